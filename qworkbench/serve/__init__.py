"""An HTTP server for one model. `lightllm` and `openai` each read their own requests and shape their own replies."""

"""The default calibration: prose, code, other languages, mathematics, and chats with tool calls.

A solver fits its calibration closely, so the text should be as varied as what the model will be used for. Start with
`windows.py`. The text files here are model-written, and the code is read from installed packages.
"""

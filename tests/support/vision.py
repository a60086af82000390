"""Tiny vision-language models with their processors, and images to show them."""

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.support.tiny import tiny_model, tiny_tokenizer

SIDE = 32
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'MARK' }}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}


def picture(seed):
    """Patches of colour."""
    colours = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((SIDE, SIDE), Image.Resampling.NEAREST)


def tiny_processor(family, tokenizer=None):
    """Each image takes 16 tokens."""
    backend = tiny_tokenizer().backend_tokenizer
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    special |= {"extra_special_tokens": GEMMA_TOKENS} if family == "gemma3" else {}
    tokenizer = tokenizer or PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    template = TEMPLATE.replace("MARK", GEMMA_TOKENS["boi_token"] if family == "gemma3" else "<image>")
    tokenizer.chat_template = template
    if family == "gemma3":
        pixels = transformers.Gemma3ImageProcessorPil(size={"height": SIDE, "width": SIDE})
        return transformers.Gemma3Processor(pixels, tokenizer, template, image_seq_length=16)
    tokenizer.add_tokens(["<global-img>"], special_tokens=True)
    tokenizer.add_tokens(["\n\n"])  # llama.cpp puts it before the whole image
    edge = {"longest_edge": SIDE}
    pixels = transformers.Idefics3ImageProcessorPil(size=edge, max_image_size=edge, do_image_splitting=False)
    return transformers.Idefics3Processor(pixels, tokenizer, image_seq_len=16, chat_template=template)


def tiny_vision_model(family, processor, **text):
    """ "gemma3", or "idefics3", which is SmolVLM's family."""
    ids = processor.tokenizer.convert_tokens_to_ids
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"image_size": SIDE, "patch_size": 4}
    text = {"vocab_size": len(processor.tokenizer), "max_position_embeddings": 256, "head_dim": 16, **text}
    text["initializer_range"] = 0.3  # so that attention is sharp, and a reply depends on the image
    text["tie_word_embeddings"] = False  # or a random Gemma would only repeat its last token
    if family == "gemma3":
        text = tiny_model(
            "gemma3_text", query_pre_attn_scalar=16, layer_types=["sliding_attention", "full_attention"], **text
        ).config
        own = {f"{name}_index": ids(token) for name, token in GEMMA_TOKENS.items()} | {"mm_tokens_per_image": 16}
    else:
        text, own = tiny_model(**text).config, {"image_token_id": ids("<image>"), "pad_token_id": 1}
    config = AutoConfig.for_model(
        family, text_config=text.to_dict(), vision_config=tower, tie_word_embeddings=False, **own
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config).eval()
        for parameter in model.parameters():  # Gemma's projector starts at 0, and would show the model nothing
            parameter += (0.2 if parameter.dim() == 1 else 0.1) * torch.randn_like(parameter)
    return model


def save_tiny_vision(folder, family):
    tiny_vision_model(family, processor := tiny_processor(family)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder

"""Kinds of text that are unlike Wikipedia, and that no method or setting has seen."""

import gettext
import inspect
import tarfile
from importlib import import_module
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS = 6
LENGTH = 512
QUESTIONS = [
    "Plan a weekend of walking in the mountains for a beginner.",
    "Why do leaves change colour in autumn?",
    "Write a shell script that renames every .jpeg file in a folder to .jpg.",
    "A train travels 210 km in 1 hour 45 minutes. What is its average speed? Explain.",
    "Write a poem about a city waking up.",
    "What caused the fall of the Western Roman Empire?",
    "Draft an email asking my landlord to repair the heating.",
    "Compare electric cars with petrol cars.",
    "How does a hash table work? Give an example in Java.",
    "My cat scratches the sofa. What should I do?",
    "What is inflation, and who gains from it?",
    "Suggest a daily routine for learning the guitar.",
    "Describe the rules of chess to someone who has never played.",
    "Is it ever right to tell a lie? Argue both sides.",
    "What should I check before buying a used bicycle?",
    "Invent a board game for four players, and explain how to win.",
]


def other_texts(name: str) -> dict[str, torch.Tensor]:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    texts = {"manual": "\n".join(list(topics.values())[40:]), "code": inspect.getsource(tarfile)}
    if tokenizer.chat_template:
        texts["chats"] = _chats(name, tokenizer)
    found = {}
    for kind, text in texts.items():
        ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
        windows = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
        found[kind] = windows[:: max(1, len(windows) // WINDOWS)][:WINDOWS]
    return found


def code_and_languages() -> dict[str, str]:
    """Four modules of the standard library; and the messages of Debian's apt and dpkg, in six languages."""
    modules = [inspect.getsource(import_module(name)) for name in ("configparser", "fractions", "tarfile", "textwrap")]
    code = dealt([source[6000:] for source in modules], 4000)
    return {"code": code, "languages": dealt(messages(["apt", "dpkg"]), 500)}


def messages(programs: list[str]) -> list[str]:
    """For each language, what these programs say in it."""
    texts = []
    for language in ("fr", "ru", "ja", "es", "pl", "zh_CN"):
        found = [gettext.translation(program, "/usr/share/locale", [language])._catalog for program in programs]
        whole = [message for catalogue in found for message in catalogue.values() if 40 < len(message) < 300]
        texts.append("\n".join(" ".join(message.split()) for message in whole))
    return texts


def dealt(texts: list[str], characters: int) -> str:
    """A little of each at a time, so that the first windows have some of all."""
    rounds = -(-min(map(len, texts)) // characters)
    return "\n".join(text[turn * characters :][:characters] for turn in range(rounds) for text in texts)


def _chats(name: str, tokenizer: AutoTokenizer) -> str:
    """The original's own answers, in its template, one chat after another."""
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    written = model.generate(**prompts, max_new_tokens=192, do_sample=True, temperature=0.8)
    answers = tokenizer.batch_decode(written[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
    for chat, answer in zip(chats, answers, strict=True):
        chat.append({"role": "assistant", "content": answer})
    return "".join(tokenizer.apply_chat_template(chats, tokenize=False))

"""Whether images in the calibration help a vision-language model, and whether the result runs elsewhere.

    python benchmarks/vision.py OUT [LLAMA_CPP_BIN]

SmolVLM is quantized twice with the default recipe, on as many tokens each time: once on images and text, and once on
text alone. Both are scored on the original's answers about other images, and on text. Then the first describes an
image in stock transformers and in llama.cpp. The images are all drawn here, and are not split into tiles.
Give it a llama.cpp that is built for this CPU: without AVX2, the tower takes minutes for one image.
"""

import random
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import qworkbench as qw

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CALIBRATED, HELD_OUT, TEXTS, LENGTH = 12, 6, 3, 480
COLOURS = ("red", "green", "blue", "orange", "purple", "black", "gold", "pink")
WORDS = ("STOP", "Open", "Coffee", "EXIT", "Library", "Sale", "Welcome", "North", "Tickets", "Bakery")


def drawn(seed: int) -> Image.Image:
    """In turn: shapes, a bar chart, and a sign in a field."""
    chance, image = random.Random(seed), Image.new("RGB", (512, 512), "white")
    pen, colours = ImageDraw.Draw(image), chance.sample(COLOURS, 5)
    if seed % 3 == 0:
        for (x, y), colour in zip(
            chance.sample([(130, 130), (380, 130), (130, 380), (380, 380)], 2), colours, strict=False
        ):
            pen.regular_polygon((x, y, chance.randint(70, 120)), chance.choice([3, 4, 90]), fill=colour)
    elif seed % 3 == 1:
        pen.text((256, 40), chance.choice(WORDS), "black", anchor="mm", font_size=36)
        for place, colour in enumerate(colours):
            pen.rectangle((50 + 85 * place, chance.randint(90, 400), 115 + 85 * place, 460), colour)
            pen.text((82 + 85 * place, 485), str(2019 + place), "black", anchor="mm", font_size=22)
    else:
        pen.rectangle((0, 0, 512, 340), "skyblue")
        pen.rectangle((0, 340, 512, 512), "green")
        pen.circle((chance.randint(60, 450), 60), 40, "yellow")
        pen.rectangle((246, 280, 266, 440), "brown")
        pen.rectangle((96, 150, 416, 290), colours[0])
        pen.text((256, 220), chance.choice(WORDS), "white", anchor="mm", font_size=64)
    return image


def in_transformers(folder: Path, image: Path) -> str:
    processor = AutoProcessor.from_pretrained(folder, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    parts = [{"type": "image", "image": Image.open(image)}, {"type": "text", "text": "Describe this image."}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": parts}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    written = model.generate(**inputs, max_new_tokens=32, do_sample=False)
    return processor.decode(written[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def in_llama_cpp(programs: Path, folder: Path, image: Path) -> str:
    files = ["-m", folder / "model.gguf", "--mmproj", folder / "mmproj-model.gguf", "--image", image]
    settings = ["-p", "Describe this image.", "-n", "32", "--temp", "0", "-t", "1", "--no-warmup"]
    return subprocess.run(
        [programs / "llama-mtmd-cli", *files, *settings], capture_output=True, text=True, check=True
    ).stdout


def main(out: Path, programs: Path) -> None:
    study = qw.Study(MODEL)
    study.processor.image_processor.do_image_splitting = False
    images = [drawn(seed) for seed in range(CALIBRATED + HELD_OUT)]

    print(both := study.calibrate(samples=TEXTS, seq_len=LENGTH, images=images[:CALIBRATED]))
    variant = study.quantize(name="images and text")
    print(study.calibrate(samples=2 * TEXTS, seq_len=-(-both.tokens // (2 * TEXTS))))
    study.quantize(name="text alone")
    print(study.perplexity(images=images[CALIBRATED:]), flush=True)
    print(study.perplexity(text="builtin", seq_len=256, windows=4), flush=True)

    folder = variant.save(out / "transformers", overwrite=True).path
    images[-1].save(image := out / "image.png")
    print("transformers:", in_transformers(folder, image).strip(), flush=True)
    folder = variant.save(out / "gguf", format="gguf", overwrite=True).path
    print("llama.cpp:", in_llama_cpp(programs, folder, image).strip())


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2] if sys.argv[2:] else "build/interop/llama/bin"))

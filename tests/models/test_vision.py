"""A vision-language model is calibrated, measured and talked to with images."""

import json

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import qworkbench as qw
from qworkbench.data.calibration import at_most
from qworkbench.layers.packed_linear import packed_layers
from qworkbench.models.images import ImageWindow
from tests.support.vision import picture, save_tiny_vision, tiny_processor, tiny_vision_model

RTN, GPTQ = qw.Recipe(method="rtn"), qw.Recipe(method="gptq")
BOTH = pytest.mark.parametrize("family", ["idefics3", "gemma3"])
ASKED = "What is this?"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: save_tiny_vision(tmp_path_factory.mktemp(family), family) for family in ("idefics3", "gemma3")}


@pytest.fixture
def study(folders):
    return qw.Study(folders["idefics3"])


def samples(*seeds):
    return [(picture(seed), ASKED, "It is a square of many colours.") for seed in seeds]


def calibrate(study, images):
    return study.calibrate("builtin", samples=4, seq_len=32, images=images)


def stock_inputs(folder, image, *later):
    first = {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": ASKED}]}
    rest = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in later]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return AutoProcessor.from_pretrained(folder).apply_chat_template([first, *rest], **options)


def stock_reply(folder, inputs):
    written = AutoModelForImageTextToText.from_pretrained(folder).generate(**inputs, max_new_tokens=8, do_sample=False)
    return tuple(written[0, inputs["input_ids"].shape[1] :].tolist())


def codes(variant):
    return torch.cat([layer.quantized_weight().codes.flatten() for layer in packed_layers(variant.model).values()])


@BOTH
def test_a_chat_about_an_image_is_that_of_stock_transformers_before_and_after_saving(family, folders, tmp_path):
    study, folder = qw.Study(folders[family]), folders[family]
    out = study.quantize(RTN, name="w4").save(tmp_path / "out").path
    replies = study.chat(ASKED, image=picture(0), max_new_tokens=8)
    assert replies["original"].token_ids == stock_reply(folder, stock_inputs(folder, picture(0)))
    assert replies["w4"].token_ids == stock_reply(out, stock_inputs(out, picture(0)))
    assert study.chat(ASKED, image=picture(1), max_new_tokens=8)["w4"].token_ids != replies["w4"].token_ids

    again = qw.Study.open(study.save(tmp_path / "study"))
    later = again.chat("And more?", after=again.conversations[0][0], max_new_tokens=8)["original"]
    inputs = stock_inputs(folder, picture(0), ("assistant", replies["original"].text), ("user", "And more?"))
    assert later.token_ids == stock_reply(folder, inputs)


@BOTH
@pytest.mark.parametrize("stream", [False, True])
def test_kl_on_images_is_that_of_the_stock_forward_over_the_answers(family, stream, folders, tmp_path):
    study = qw.Study(folder := folders[family], stream=stream)
    out = study.quantize(RTN, name="w4").save(tmp_path / "out", format="dense").path
    models, kls = [AutoModelForImageTextToText.from_pretrained(each) for each in (folder, out)], []
    for image, _, answer in (given := samples(0, 1)):
        inputs = stock_inputs(folder, image)
        ids, first = torch.tensor([study.tokenizer(answer).input_ids]), inputs["input_ids"].shape[1]
        more = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
        inputs = {name: torch.cat([t, more[name]], 1) if name in more else t for name, t in inputs.items()}
        p, q = (model(**inputs).logits[0, first - 1 : -1].log_softmax(-1).detach() for model in models)
        kls.append((p.exp() * (p - q)).sum(-1))
    score = study.perplexity(images=given, batch_size=2)["w4"]
    assert score.tokens == len(torch.cat(kls)) and score.kl == pytest.approx(float(torch.cat(kls).mean()), rel=1e-3)


@pytest.mark.parametrize(
    ("family", "stream", "settings"),
    [
        ("idefics3", False, {}),
        ("gemma3", True, {"method": "gptq", "head_bits": 4}),
        ("idefics3", False, {"method": "guided", "own_tokens": 32}),
        ("gemma3", False, {"target_bits": 4.5}),
    ],
)
def test_the_pixels_reach_the_solver(family, stream, settings, folders):
    study, made = qw.Study(folders[family], stream=stream), []
    for seeds in [(0, 1), (2, 3), (0, 1)]:  # the tokens are the same each time
        made.append((calibrate(study, samples(*seeds)).hash, codes(study.quantize(qw.Recipe(**settings)))))
    assert made[0][0] == made[2][0] != made[1][0]
    assert torch.equal(made[0][1], made[2][1]) and not torch.equal(made[0][1], made[1][1])


def test_the_original_answers_where_no_answer_is_given_and_its_tower_looks_once(study):
    looks = []
    study.model.model.vision_model.register_forward_hook(lambda *_: looks.append(1))
    window = calibrate(study, [(picture(0), ASKED)]).windows[-1]
    study.quantize()
    study.activations()
    assert len(looks) == 1
    reply = study.chat(ASKED, "original", image=picture(0), max_new_tokens=64)["original"]
    assert tuple(window) == (*reply.prompt_ids, *(t for t in reply.token_ids if t != study.model.config.image_token_id))


def test_images_are_kept_by_a_study_and_never_by_a_checkpoint(tmp_path):
    source = save_tiny_vision(tmp_path / "model", "idefics3")
    (source / "photos").mkdir()
    for seed in (0, 1):
        picture(seed).save(source / "photos" / f"holiday{seed}.png")
    study = qw.Study(source)
    calibration, variant = calibrate(study, source / "photos"), study.quantize(GPTQ)
    out = variant.save(tmp_path / "out").path
    assert not [*out.rglob("*.png")] and not any(b"holiday" in path.read_bytes() for path in out.iterdir())
    assert json.loads((out / "qworkbench.json").read_text())["calibration"]["text"].endswith("and 2 images")

    again = qw.Study.open(study.save(tmp_path / "study"))
    assert again.calibration.hash == calibration.hash and torch.equal(codes(again.quantize(GPTQ)), codes(variant))
    assert "2 of its 2 images are in both" in again.perplexity(images=source / "photos").notices[0]
    assert not again.perplexity(images=samples(5, 6)).notices


def test_a_calibration_is_shortened_without_cutting_an_image(study):
    calibration = study.calibrate("builtin", samples=8, seq_len=64, images=samples(*range(8)))
    short = at_most(calibration, calibration.tokens // 2)
    kept = [window for window in short.windows if isinstance(window, ImageWindow)]
    assert 3 <= len(kept) <= 4 and set(kept) < set(calibration.windows) and short.tokens <= calibration.tokens // 2


def test_images_count_towards_enough_tokens(study):
    assert "fewer than" in study.calibrate("builtin", samples=1, seq_len=16, images=samples(0)).notices[0]
    assert not study.calibrate("builtin", samples=1, seq_len=16, images=samples(0, 1, 2)).notices


def test_a_model_object_takes_its_processor_in_place_of_a_tokenizer(tmp_path):
    model = tiny_vision_model("idefics3", processor := tiny_processor("idefics3"))
    with pytest.raises(qw.QWorkbenchError, match="tokenizer=processor"):
        qw.Study(model, tokenizer=processor.tokenizer).chat(ASKED, image=picture(0))
    study = qw.Study(model, tokenizer=processor)
    again = qw.Study.open(study.save(tmp_path / "study"))
    assert len({each.chat(ASKED, image=picture(0), max_new_tokens=4)["original"].text for each in (study, again)}) == 1


def test_what_is_no_image_is_refused_and_the_calibration_stays(study, tiny_folder, tmp_path):
    before = calibrate(study, None)
    (tmp_path / "notes.png").write_text("no image")
    (tmp_path / "empty").mkdir()
    for images, cause in [
        (tmp_path / "notes.png", "notes.png cannot be read"),
        (["absent.png"], "There is no image absent.png"),
        (tmp_path / "empty", "There is no image in"),
        ([3], "not an image"),
        ([(picture(0), 3)], "question"),
        ([(picture(0), "word " * 300)], "reads at most 256"),
    ]:
        with pytest.raises(qw.QWorkbenchError, match=cause):
            calibrate(study, images)
    assert study.calibration is before
    with pytest.raises(qw.QWorkbenchError, match="no vision tower"):
        qw.Study(tiny_folder).chat(ASKED, image=picture(0))
    with pytest.raises(qw.QWorkbenchError, match="beside images"):
        study.perplexity(images=samples(0), text="builtin")
    study.quantize(RTN)
    with pytest.raises(qw.QWorkbenchError, match="not traced in a reply about an image"):
        study.tokens(study.chat(ASKED, image=picture(0), max_new_tokens=2))


def test_the_commands_take_images(folders, run, tmp_path):
    folder = folders["idefics3"]
    (tmp_path / "photos").mkdir()
    picture(0).save(file := tmp_path / "photos" / "a.png")
    small = ("--calibration", "builtin", "--samples", 2, "--seq-len", 32, "--card-windows", 0)
    assert "and 1 image" in run("quantize", folder, "--images", "photos", "--out", "out", *small).out
    assert json.loads(run("perplexity", "out", "--against", folder, "--images", "photos", "--json").out)["kl"] > 0
    said = json.loads(run("chat", folder, "--image", file, "--prompt", ASKED, "--max-new-tokens", 8, "--json").out)
    assert said["replies"][0]["text"] == qw.Study(folder).chat(ASKED, image=file, max_new_tokens=8)["original"].text

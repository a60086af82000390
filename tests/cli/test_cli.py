import io
import json
import sys

import pytest

import qworkbench as qw
from tests.support.helpers import assert_same_weights, python, random_ids
from tests.support.tiny import save_tiny


def test_quantize_perplexity_and_chat_give_what_python_does(run, tiny_folder, tmp_path):
    ids = random_ids(8, 40).tolist()
    (tmp_path / "ids.json").write_text(json.dumps(ids))
    flags = ["--bits", 3, "--group-size", 32, "--asymmetric", "--skip", "o_proj", "--calibration", "ids.json"]
    output = run("quantize", tiny_folder, "--out", "w3", *flags, "--json")
    report = json.loads(output.out)
    study = qw.Study(tiny_folder)
    study.calibrate(ids)
    variant = study.quantize(qw.Recipe(bits=3, group_size=32, symmetric=False, skip="o_proj"))
    assert_same_weights(qw.load("w3"), variant)
    assert (report["calibration_tokens"], report["bits_per_weight"]) == (320, variant.bits_per_weight)
    assert report["seconds"] > 0 and report["bytes"] > variant.bytes and "Quantizing: 100%" in output.err

    output = run("perplexity", "w3", "--against", tiny_folder, "--seq-len", 64, "--windows", 3, "--json")
    report, score = json.loads(output.out), study.perplexity(seq_len=64, windows=3)[variant.name]
    assert [report["perplexity"], report["kl"], report["tokens"]] == pytest.approx([score.perplexity, score.kl, 189])
    assert report["protocol"]["partial"] and "Scoring: 100%" in output.err and "Notice: WikiText-2" in output.err
    assert "kl" not in json.loads(run("perplexity", "w3", "--windows", 1, "--json").out)
    assert "partial run, 2 of" in run("perplexity", "w3", "--windows", 2, "--stride", 16).out

    report = json.loads(run("chat", tiny_folder, "w3", "--prompt", "Hi", "--max-new-tokens", 5, "--json").out)
    replies = study.chat("Hi", max_new_tokens=5)
    assert [row["model"] for row in report["replies"]] == [str(tiny_folder), "w3"]
    assert [row["text"] for row in report["replies"]] == [reply.text for reply in replies.values()]


def test_chat_without_a_prompt_holds_a_conversation(run, tiny_folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("One\r\nTwo\n\nNever read\n"))
    output = run("chat", tiny_folder, "--max-new-tokens", 5).out
    study = qw.Study(tiny_folder)
    first = study.chat("One", max_new_tokens=5)
    assert output == f"{first['original']}\n{study.chat('Two', after=first, max_new_tokens=5)['original']}\n"


def test_an_ascii_terminal_gets_the_table_too(run, tiny_folder, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", terminal)
    run("perplexity", tiny_folder, "--windows", 2)
    assert b"? is one standard error" in terminal.buffer.getvalue()


def test_flags_override_a_recipe_file(run, tiny_folder):
    run("quantize", tiny_folder, "--out", "a", "--bits", 3, "--samples", 2, "--skip", "k_proj")
    output = run(
        "quantize", tiny_folder, "--out", "b", "--recipe", "a/recipe.json", "--method", "rtn", "--group-size", -1
    )
    assert qw.load("b").recipe == qw.Recipe(method="rtn", bits=3, group_size="channel", skip="k_proj")
    assert "from_pretrained('b')" in output.out


def test_a_new_method_keeps_the_settings_of_the_methods_that_stay(run, tiny_folder, tmp_path):
    (tmp_path / "r.json").write_text('{"method": "quarot+gptq", "seed": 3, "damping": 0.2, "max_tokens": 256}')
    common = ["quantize", tiny_folder, "--out", "a", "--overwrite", "--recipe", "r.json", "--json"]
    recipe = json.loads(run(*common, "--method", "corrected+quarot", "--set", "max_tokens=null").out)["recipe"]
    assert (recipe["seed"], recipe["damping"], recipe.get("max_tokens")) == (3, 0.1, None)
    recipe = json.loads(run(*common, "--method", "rtn", "--set", "skip=o_proj", "--skip", "mlp").out)["recipe"]
    assert recipe["skip"] == ["o_proj", "mlp"] and "seed" not in recipe


def test_stacks_named_recipes_and_any_setting_are_within_reach(run, tiny_folder):
    flags = [
        "--recipe",
        "fast",
        "--method",
        "awq+gptq",
        "--grid",
        "nf4",
        "--set",
        "awq-scales=both",
        "--set",
        "act_order=False",
    ]
    report = json.loads(
        run("quantize", tiny_folder, "--out", "a", *flags, "--samples", 64, "--format", "dense", "--json").out
    )
    expected = {"method": "awq+gptq", "grid": "nf4", "awq_scales": "both", "act_order": False}
    assert expected.items() <= report["recipe"].items() and report["calibration_tokens"] == 2048


def test_gpt2_is_saved_without_naming_a_format(run, tmp_path):
    source = save_tiny(tmp_path / "gpt2", "gpt2")
    assert json.loads(run("quantize", source, "--out", "w4", "--samples", 4, "--json").out)["format"] == "gptq"
    assert (
        json.loads(run("quantize", source, "--out", "w5", "--samples", 4, "--bits", 5, "--json").out)["format"]
        == "qworkbench"
    )
    assert "continues your text" in run("chat", "w4", "--prompt", "Hi", "--max-new-tokens", 2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--bits", 9], "bits cannot be 9"),
        (["--bits", "four"], "Invalid value"),
        (["--group-size", 48], "do not divide"),
        (["--group-size", "big"], "group_size cannot be 'big'"),
        (["--method", "gtpq"], "Did you mean 'gptq'"),
        (["--set", "dampng=1"], "Did you mean 'damping'"),
        (["--set", "damping"], "gives no value"),
        (["--grid", "nf4", "--format", "gptq"], "has no grid nf4"),
        (["--bits", 8, "--set", "bits=3"], "bits is given twice"),
        (["--recipe", "x" * 300], "is too long"),
        (["--recipe", "nope"], "neither a recipe"),
        (["--format", "onnx"], "no format 'onnx'"),
        (["--format", "gptq", "--bits", 6], "not 6"),
        (["--skip", "nothing"], "matches no layer"),
        (["--calibration", "missing.txt"], "neither a corpus nor a file"),
        (["--device", "tpu"], "cannot be used"),
        (["--out", "."], "working directory"),
    ],
)
def test_a_mistake_exits_with_2_before_any_work(run, tiny_folder, tmp_path, flags, message):
    output = run("quantize", tiny_folder, "--out", "out", *flags, "--json", status=2)
    assert message in output.err and "Traceback" not in output.err and "Quantizing" not in output.err
    assert output.out == "" and not list(tmp_path.iterdir())


def test_json_has_every_notice_that_was_shown(run, tiny_folder):
    output = run("quantize", tiny_folder, "--out", "out", "--method", "rtn", "--samples", 3, "--json")
    shown = [line.removeprefix("Notice: ") for line in output.err.splitlines() if line.startswith("Notice: ")]
    assert json.loads(output.out)["notices"] == shown and "needs no calibration" in shown[0]


def test_a_number_may_start_with_its_point(run, tiny_folder):
    flags = ["--method", "gptq", "--set", "damping=.05", "--samples", 2, "--card-windows", 0, "--json"]
    assert json.loads(run("quantize", tiny_folder, "--out", "out", *flags).out)["recipe"]["damping"] == 0.05


def test_a_prompt_in_another_encoding_is_refused_by_name(run, tiny_folder, monkeypatch):
    assert "not UTF-8" in run("chat", tiny_folder, "--prompt", "caf\udce9", status=2).err
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\n"), encoding="utf-8"))
    assert "not UTF-8" in run("chat", tiny_folder).err


def test_the_servers_flags_are_not_dropped_before_a_command(run):
    assert "go after the command" in run("--port", 9999, "app", status=2).err


def test_help_does_not_wait_for_torch():
    python("-c", "import sys, qworkbench.cli; assert 'torch' not in sys.modules")


def test_a_study_leaves_pyarrow_unloaded_for_the_sake_of_small_machines():
    python("-c", "import sys, qworkbench.study; assert 'pyarrow' not in sys.modules")


def test_every_command_that_reads_a_checkpoint_takes_a_gguf_file(run, tiny_folder):
    run("quantize", tiny_folder, "--out", "out", "--method", "rtn", "--format", "gguf", "--card-windows", 0)
    scores = json.loads(run("perplexity", "out/model.gguf", "--against", tiny_folder, "--windows", 1, "--json").out)
    assert 0 < scores["kl"] < 0.1
    assert json.loads(run("chat", "out", "--prompt", "Hi", "--max-new-tokens", 2, "--json").out)["replies"]
    assert json.loads(run("bench", "out/model.gguf", "--pairs", "4-2", "--trials", 1, "--json").out)["rows"]
    assert "128" in run("bench", "out", "--pairs", "200-2", status=2).err

"""The library leaves the user's notebook as it found it. It runs in a new process, so that the imports count too."""

from tests.support.helpers import python

SESSION = """
import copy, csv, gc, logging, os, random, re, signal, sys, warnings
import datasets, numpy, torch, transformers, yaml

PANELS = re.escape("qworkbench.widgets.")

def state():
    loggers = {name: logging.getLogger(name) for name in ("", "torch", "transformers", "huggingface_hub", "datasets")}
    return {
        "torch's generator": torch.get_rng_state().tolist(),
        "numpy's generator": numpy.random.get_state()[1].tolist() + [numpy.random.get_state()[2]],
        "random's generator": random.getstate(),
        "defaults": (torch.get_default_dtype(), torch.get_default_device(), numpy.geterr()),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")),
        "matmul": (torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32,
                   torch.backends.cudnn.allow_tf32, torch.are_deterministic_algorithms_enabled()),
        # The panels add one filter, for the notices that they raise and show themselves. It can hide nothing else.
        "filters": [each for each in warnings.filters if getattr(each[3], "pattern", "") != PANELS],
        "hooks": (warnings.showwarning, sys.excepthook, sys.stdout, sys.stderr, signal.getsignal(signal.SIGINT)),
        "logging": {name: (logger.level, list(logger.handlers)) for name, logger in loggers.items()},
        "bars": (transformers.utils.logging.is_progress_bar_enabled(), datasets.is_progress_bar_enabled()),
        "limits": (csv.field_size_limit(), sys.getrecursionlimit(), gc.isenabled()),
        "yaml": yaml.safe_load("1e-3"),
        "folder": (os.getcwd(), list(sys.path)),
        **{f"${name}": value for name, value in os.environ.items()},
    }

def objects():
    return {
        "weights": {name: tensor.tolist() for name, tensor in [*model.named_parameters(), *model.named_buffers()]},
        "gradients": [(each.requires_grad, each.grad, each.dtype) for each in model.parameters()],
        "modules": [(id(each), each.training, {*each._forward_hooks, *each._forward_pre_hooks}, {*vars(each)})
                    for each in model.modules()],
        "configs": (model.config.to_dict(), model.config._attn_implementation, model.generation_config.to_dict()),
        "tokenizer": (tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.padding_side,
                      tokenizer.special_tokens_map),
        "lists": copy.deepcopy([texts, chats, ids, overrides]),
        "data set": (dataset.to_dict(), dataset.format, dataset._fingerprint),
    }

def check(step):
    after = state() | objects()
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    print(*(f"{step}: {key}\\n" for key in changed), sep="", end="")
    before.clear(), before.update(after)

source, out = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(source).train()
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
texts, ids, overrides = ["Some words of my own. " * 60, " "], [[5, 6, 7], []], {"v_proj": {"bits": 8}}
chats = [[{"Role": "User", "content": "Hello"}], [{"from": "human", "value": "Good day"}]]
dataset = datasets.Dataset.from_dict({"Text": texts})
open(f"{out}/a.csv", "w").write("text\\nSome words")
open(f"{out}/a.yaml", "w").write("a: 1")
torch.set_num_threads(2), torch.set_float32_matmul_precision("high"), torch.manual_seed(7)
before = state() | objects()

import qworkbench as qw
qw.Study, qw.load, qw.Workbench
from qworkbench.core.files import expanded, read_yaml
from tests.support.helpers import use_every_measure
check("import")
study = qw.Study(model, tokenizer=tokenizer, device="cpu")
for text in (f"{out}/a.csv", chats, ids, texts, dataset):
    study.calibrate(text, samples=4, seq_len=32)
read_yaml(expanded(f"{out}/a.yaml"))
check("calibrate")
variant = study.quantize(qw.Recipe(group_size=32, overrides=overrides))
study.quantize(qw.Recipe(method="awq", group_size=32))
check("quantize")
use_every_measure(study, variant)
study.chat("Hello", max_new_tokens=4, temperature=1)
check("measure")
variant.save(f"{out}/variant"), study.save(f"{out}/study")
check("save")
qw.load(f"{out}/variant", device="cpu"), qw.Study.open(f"{out}/study", device="cpu"), qw.Study(source, device="cpu")
check("load")
"""


def test_no_global_state_and_none_of_the_users_objects_are_changed(tiny_folder, tmp_path):
    assert python("-c", SESSION, tiny_folder, tmp_path, env={"OMP_WAIT_POLICY": "PASSIVE"}).stdout == ""

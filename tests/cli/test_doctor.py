import json

import torch

from qworkbench.hardware import containers
from qworkbench.kernels import dispatch as products
from qworkbench.kernels.cpu import products as cpu_products


def test_it_reports_what_is_really_there(run, monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text("1000000000\n")
    (tmp_path / "memory.stat").write_text("anon 400000000\n")
    (tmp_path / "wiki.test.raw").write_text("Words")
    monkeypatch.setattr(containers, "CGROUP", tmp_path)
    monkeypatch.setenv("QWORKBENCH_WIKITEXT2", str(tmp_path))
    report = json.loads(run("doctor", "--device", "cpu", "--json").out)
    assert report["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0] and "cpu" in report["devices"]
    assert report["memory"] == {"free_bytes": 6e8, "host_limit_bytes": 1e9, "container_limit_bytes": 1e9}
    assert (report["kernels"]["one_token"], report["kernels"]["decoding"]) == ("packed_product", "fused")
    assert "has no wiki.train.raw" in report["data"]["wikitext2"] and report["notices"] == []

    (tmp_path / "wiki.valid.raw").write_text("Words")
    words = " ".join(run("doctor", "--device", "cpu").out.split())
    assert "container limit 1.0 GB" in words and f"{tmp_path} (validation and test)" in words


def test_a_kernel_that_fails_its_check_is_named(run, monkeypatch):
    def wrong_product(tiles, x, bias):
        return -tiles.plain_product(x, bias)

    monkeypatch.setattr(products, "_chosen", {})
    monkeypatch.setattr(cpu_products, "candidates", lambda *args: [wrong_product])
    report = json.loads(run("doctor", "--device", "cpu", "--json").out)
    assert report["kernels"]["one_token"] == "plain_product" and "wrong_product" in report["notices"][0]


def test_a_device_that_is_not_there_is_a_users_mistake(run):
    assert "cannot be used" in run("doctor", "--device", "cuda:99", status=2).err
    assert "no GPU to check" in run("doctor", "--gpu", "--device", "cpu", status=2).err

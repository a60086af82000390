"""Recipes and configs as people save them, and the limits on them."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import qworkbench as qw
from qworkbench.compat.all_in_one import Config
from qworkbench.core.errors import TextError
from qworkbench.core.files import CONFIG_BYTES, read_config
from tests.data.test_readers import SAVED


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")

    def read(name, data, keys=()):
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_config(folder / name, keys)

    return read


@pytest.mark.parametrize("saved", SAVED)
def test_recipes_and_configs_in_every_encoding(saved, tmp_path):
    (tmp_path / "recipe.json").write_bytes(SAVED[saved]('\n{\n "bits": 3,\n\n "skip": ["café"]\n}\n\n'))
    assert qw.Recipe.open(tmp_path / "recipe.json") == qw.Recipe(bits=3, skip=["café"])
    (tmp_path / "config.yaml").write_bytes(SAVED[saved]("# Mine\n\nrepo_id:\n  - café\n\nNum_Trials: 7\n"))
    settings = Config.read(tmp_path / "config.yaml").settings
    assert (settings["repo_id"], settings["num_trials"]) == (["café"], 7)


@pytest.mark.parametrize("name", ["a.json", "a.yml"])
@pytest.mark.parametrize("key", ["Group_Size", "GROUP_SIZE", "group size", "groupSize", " group-size "])
def test_known_keys_are_read_in_any_spelling_and_others_are_kept(read, name, key):
    text = json.dumps({key: 32, "Overrides": {"Q_proj": {key: "Value"}}})
    expected = {"group_size": 32, "overrides": {"Q_proj": {"group_size": "Value"}}}
    assert read(name, text, ["group_size", "overrides"]) == expected


def test_anchors_aliases_and_merge_keys(read):
    text = "a: &a {bits: 4, lr: 1e-3}\nb: &b\n  <<: *a\n  bits: 8\nc:\n  <<: [*b, *a]\nd: *a"
    found = read("a.yaml", text)
    four, eight = {"bits": 4, "lr": 0.001}, {"bits": 8, "lr": 0.001}
    assert found == {"a": four, "b": eight, "c": eight, "d": four} and found["d"] is not found["a"]


def doubling(first, step, times):
    return f"k0: &k0 {first}\n" + "".join(f"k{n + 1}: &k{n + 1} {step.replace('@', f'*k{n}')}\n" for n in range(times))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", doubling("[x]", "[@, @]", 30), "limit of 100,000 values"),
        ("a.yaml", doubling("{x: 1}", "{<<: [@, @]}", 30), "limit of 100,000 values"),
        ("a.yaml", doubling("x" * 10_000, "[@, @]", 10), "or 4 MB"),
        ("a.yaml", doubling("x", "[@]", 40), "more than 32 deep"),
        ("a.yaml", "[" * 10_000, "more than 32 deep"),
        ("a.yaml", "a: &a [*a]", "inside its own anchor"),
        ("a.yaml", "a: *b", "undefined alias"),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a.yaml", "a: 1\nbits:\u00a04\nb: 2", r"Line 2 has a special space \(U\+00A0\)"),
        ("a.yaml", "a:\n  b: 1\n  \u2003c\n  d: 2", r"Line 3 has a special space \(U\+2003\)"),
        ("a.yaml", "a: !!bool 7", "cannot be read"),
        ("a.yaml", "bits: 4\nBits: 8", "'bits' twice"),
        ("a.yaml", " " * (CONFIG_BYTES + 1), "limit of 4 MB"),
        ("a.json", " " * (CONFIG_BYTES + 1), "limit of 4 MB"),
        ("a.json", "[" * 33 + "]" * 33, "more than 32 deep"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", '{"bits": 4, "bits": 8}', "'bits' twice"),
        ("a.json", '{\n"bits": 4,\n}', "line 3"),
        ("a.json", '{"bits": ', "cut short"),
    ],
    ids=range(19),
)
def test_what_is_wrong_or_beyond_a_limit_is_refused(read, name, text, message):
    with pytest.raises(TextError, match=message):
        read(name, text, ["bits"])


words = st.text("ab é:#-*&'", max_size=6)
plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=12,
)


@given(plain, st.sampled_from(sorted(SAVED)))
def test_whatever_is_written_is_read_back(read, value, saved):
    data = {"one": value, "again": value}  # which YAML writes as an alias
    assert read("a.yaml", SAVED[saved](yaml.safe_dump(data, allow_unicode=True))) == data
    assert read("a.json", SAVED[saved](json.dumps(data, indent=1, ensure_ascii=False))) == data


@given(st.lists(st.sampled_from([*"a:-[]{},?\n \t'1", "&a ", "*a ", "<<: ", "!!int ", "!!set ", "2024-13-45"])))
def test_any_yaml_is_read_or_explained(read, parts):
    try:
        found = read("a.yaml", "".join(parts))
    except TextError as error:
        assert "a.yaml" in error.cause and error.remedy
    else:
        assert found == yaml.safe_load("".join(parts))

"""A stored class is known by its tag and version, and not by its name."""

from dataclasses import dataclass

import pytest

from qworkbench.core.record import Writer, read, stored


def test_an_old_record_opens_after_its_class_is_renamed_and_changed():
    @stored("test.length")
    @dataclass
    class Old:
        centimetres: int

    record = Writer().write([Old(250)])
    assert record == [{"test.length": {"centimetres": 250}}]

    @stored("test.length", version=2, migrate=lambda values, version: {"metres": values["centimetres"] / 100})
    @dataclass
    class New:
        metres: float
        note: str = ""

    assert read(record, {}) == (New(2.5),)
    assert Writer().write(New(3)) == {"test.length@2": {"metres": 3, "note": ""}}
    assert read({"test.length@2": {"metres": 3}}, {}) == New(3)


def test_a_class_with_no_tag_is_refused_with_the_remedy():
    @dataclass
    class Untagged:
        value: int

    with pytest.raises(TypeError, match="Mark its class with @stored"):
        Writer().write(Untagged(1))

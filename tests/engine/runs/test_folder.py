import pytest
import torch
from safetensors.torch import save_file

import ganforge
from ganforge import UserError
from ganforge.runs import checkpoint
from ganforge.runs.folder import Run


def test_training_never_starts_on_existing_files(trained_copy, pictures, tiny):
    before = {path: path.read_bytes() for path in trained_copy.rglob("*") if path.is_file()}
    for out, message in (("", "already holds a run"), ("samples", "not an empty"), ("config.toml", "not an")):
        with pytest.raises(UserError, match=message):
            ganforge.train(pictures, trained_copy / out, steps=1, **tiny)
    assert {path: path.read_bytes() for path in trained_copy.rglob("*") if path.is_file()} == before


def test_a_run_that_never_starts_leaves_no_folder(tmp_path, tiny):
    with pytest.raises(UserError, match="absent"):
        ganforge.train(tmp_path / "absent", tmp_path / "runs/new", steps=1, **tiny)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_killed_during_its_first_save_is_used_again(pictures, tiny, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/.step-00000000.safetensors.partial").write_bytes(b"half")
    ganforge.train(pictures, tmp_path, steps=0, **tiny)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000000.safetensors"]


def test_a_run_has_one_writer_and_any_readers(trained_copy):
    with Run(trained_copy).locked():
        with pytest.raises(UserError, match="another process is training"):
            ganforge.resume(trained_copy, steps=21)
        assert ganforge.load(trained_copy).step == 20


def test_a_reader_follows_a_checkpoint_replaced_under_it(trained_copy, monkeypatch):
    run, read = Run(trained_copy), checkpoint.read
    newest = run.saved()[20]
    hidden = newest.rename(trained_copy / "hidden")

    def read_late(path, prefix):
        if hidden.exists():
            hidden.rename(newest)
            path.unlink()
        return read(path, prefix)

    monkeypatch.setattr(checkpoint, "read", read_late)
    assert ganforge.load(trained_copy).step == 20


def test_damaged_and_newer_checkpoints_are_named(trained_copy):
    last = Run(trained_copy).saved()[20]
    last.write_bytes(last.read_bytes()[:-10])
    with pytest.raises(UserError, match=f"{last.name} is damaged"):
        ganforge.load(trained_copy)
    save_file({"x": torch.zeros(1)}, last, {"format_version": str(checkpoint.FORMAT + 1)})
    with pytest.raises(UserError, match="newer ganforge"):
        ganforge.load(trained_copy)

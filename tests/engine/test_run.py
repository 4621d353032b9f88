import json
from dataclasses import asdict

import pytest
import torch
from safetensors.torch import save_file

import ganforge
from ganforge import UserError, checkpoint
from ganforge.run import Run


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


def test_a_run_of_format_1_opens_and_resumes_exactly(pictures, tiny, tmp_path):
    """Format 1 had these settings and header fields alone, and the same tensors."""
    plain = tiny | {"recipe": "dcgan-2015", "ema_half_life_images": 50}
    whole = Run(ganforge.train(pictures, tmp_path / "whole", steps=8, **plain))
    old = Run(ganforge.train(pictures, tmp_path / "old", steps=4, **plain))
    known = """
        size channels fit resample background white_level classes include exclude split holdout loader
        memory_gb cache_dir cache_gb workers flip latent width batch seed lr_g lr_d beta1 beta2
        ema_half_life_images precision kernels compile graph deterministic threads steps epochs minutes
        checkpoint_every_minutes checkpoint_every_steps keep_checkpoints config recipe data fingerprint
        count cpu_only plan step seconds
    """.split()  # noqa: SIM905
    for step, file in old.saved().items():
        header, tensors = old.load(step)
        values = json.loads(
            json.dumps(asdict(header)), object_hook=lambda d: {k: v for k, v in d.items() if k in known}
        )
        del values["classes"]
        save_file(tensors, file, {"format_version": "1", "header": json.dumps(values)})
    lines = old.config_file.read_text().splitlines(keepends=True)
    old.config_file.write_text("".join(line for line in lines if line.split()[0] in known))
    assert ganforge.load(old.path).step == 4
    ganforge.resume(old.path, steps=8)
    torch.testing.assert_close(old.load()[1], whole.load()[1], rtol=0, atol=0)

import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from ganforge.base import limits
from ganforge.base.errors import UserError
from ganforge.data.loaders import cache, decoding
from ganforge.data.sources import trees

ENTRY_GB = 40 * 8 * 8 / 1e9


@pytest.fixture
def forty(user, monkeypatch):
    """Forty images, decoded ten to a chunk."""
    user.numbered(40)
    monkeypatch.setattr(
        decoding, "CHUNK_BYTES", 10 * sum(p.stat().st_size for p in user.root.iterdir()) // 40
    )
    return user


def decoded(user, **settings):
    """How many images a start has to decode. It must give the right pixels."""
    user.said.clear()
    assert user.pixels(**settings)[:, 0, 0, 0].tolist() == list(range(40))
    return sum(int(line.split()[1]) for line in user.said if line.startswith("Decoding"))


def test_a_second_start_decodes_nothing_and_still_names_bad_files(forty):
    forty.put("bad.png", b"junk")
    before = sorted(forty.root.iterdir())
    assert [decoded(forty, workers=2), decoded(forty)] == [41, 0]
    assert "bad.png: not an image" in forty.told
    assert decoded(forty, size=(4, 4)) == 41
    assert sorted(forty.root.iterdir()) == before


@pytest.mark.parametrize(
    ("file", "damage", "again"),
    [
        ("journal", lambda data: data[:-5], 10),
        ("journal", lambda data: data[:-1], 10),
        ("journal", lambda data: b"", 40),
        ("pixels", lambda data: data[: 25 * 64], 20),
        ("pixels", lambda data: data[: 15 * 64] + bytes(24 * 64), 30),
    ],
)
def test_a_torn_entry_is_mended_from_its_last_good_chunk(forty, file, damage, again):
    decoded(forty)
    [path] = forty.cache.glob(f"decoded/*/{file}")
    path.write_bytes(damage(path.read_bytes()))
    assert [decoded(forty), decoded(forty)] == [again, 0]


def test_a_disk_that_goes_away_is_not_remembered_as_bad_files(forty, monkeypatch):
    def failing(self, name, read=trees.Folder.read):
        if name > "025":
            raise OSError(errno.EIO, "Input/output error")
        return read(self, name)

    with monkeypatch.context() as patch:
        patch.setattr(trees.Folder, "read", failing)
        with pytest.raises(UserError, match=r"025.png.*Input/output"):
            forty.open()
    assert decoded(forty) == 20


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
def test_a_killed_run_leaves_no_worker_holding_the_lock(forty):
    script = f"""
import os, signal
from ganforge.data import sources
from ganforge.data.loaders import cache
from ganforge.data.loaders import decoding
from ganforge.config import data as settings
def dying(*args):
    for number, chunk in enumerate(decoding.decode_all(*args)):
        if number == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        yield chunk
cache.decode_all, decoding.CHUNK_BYTES = dying, {decoding.CHUNK_BYTES}
chosen = settings.DataSettings(workers=2)
source = sources.open_source({str(forty.root)!r}, chosen, (), print)
cache.load_pixels(source, *decoding.probe(source, chosen), chosen, print)
"""
    # The pipes close only when every worker has gone too.
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60).returncode
        == -signal.SIGKILL
    )
    assert decoded(forty) == 10


def test_two_runs_at_once_decode_once(forty):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: forty.pixels(workers=1), range(2))
    assert np.array_equal(first, second) and first[:, 0, 0, 0].tolist() == list(range(40))
    assert forty.told.count("Decoding") == 1


def test_the_least_recently_used_entry_goes_and_its_reader_goes_on(forty):
    bound = {"cache_gb": 2.5 * ENTRY_GB}
    decoded(forty, background=1, **bound)
    reader = forty.open(background=2, loader="cache", memory_gb=1e-6, **bound)
    for entry in forty.cache.glob("decoded/*/"):
        os.utime(entry, (0, 0))
    stranger = forty.put("../cache/decoded/mine/pixels", b"not ours")
    assert [decoded(forty, background=level, **bound) for level in (1, 3, 1)] == [0, 40, 0]
    assert len(list(forty.cache.glob("decoded/*/journal"))) == 2 and stranger.exists()
    assert sorted(forty.batch(reader.batches(40, 0), 0)[0][:, 0, 0, 0]) == list(range(40))


def test_a_cache_that_cannot_hold_the_set_says_so_first(forty, monkeypatch):
    with pytest.raises(UserError, match="but cache_gb is"):
        forty.open(cache_gb=ENTRY_GB / 2)
    with pytest.raises(UserError, match=r"Cannot write the cache in .*000.png.*cache_dir"):
        forty.open(cache_dir=str(forty.root / "000.png" / "cache"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=cache.SPARE_BYTES + 1000))
    with pytest.raises(UserError, match=r"GB is free. Set cache_dir"):
        forty.open()
    assert "Decoding" not in forty.told


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "memory.max": "1000"},
        {
            "cpu/cpu.cfs_quota_us": "100000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1000",
        },
    ],
)
def test_workers_and_residency_follow_a_containers_limits(forty, monkeypatch, files):
    monkeypatch.setattr(limits, "CGROUP", forty.folder / "cgroup")
    forty.put("../cgroup/cpu.max", b"max 100000")
    forty.put("../cgroup/memory.max", b"max")
    assert limits.cpu_count() >= 1 and forty.open().loader == "resident"
    for name, text in files.items():
        forty.put(f"../cgroup/{name}", text.encode())
    assert limits.cpu_count() == 1 and forty.open().loader == "cache"
    assert "memory_gb" in forty.told

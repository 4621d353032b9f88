"""Public sets by name: downloaded once into the cache, and checked against their published checksums."""

import shutil
from pathlib import Path

from ganforge.base import hub
from ganforge.config.data import Say
from ganforge.data.sources.cache_folder import writing

# name: the address of its folder, and each file's checksum
PUBLIC = {
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar10": (
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
    ),
    "flowers": (
        "https://storage.googleapis.com/download.tensorflow.org/example_images/",
        {"flower_photos.tgz": "sha256:4c54ace7911aaffe13a365c34f650e71dd5bf1be0a58b464e5a7183e3e595d9c"},
    ),
}


def download(name: str, root: Path, say: Say) -> Path:
    """Return the set's folder, after downloading it if need be. It gets its name only when it is whole."""
    import pooch

    address, files = PUBLIC[name]
    folder, partial = root / "downloads" / name, root / "downloads" / f"{name}.partial"
    with writing(folder, say):
        if folder.is_dir():
            return folder
        shutil.rmtree(partial, ignore_errors=True)
        for file, checksum in files.items():
            say(f"Downloading {address}{file}")
            cure = "Try again, or give a folder that holds it."
            path = hub.download(address + file, checksum, partial, cure)
            if file.endswith((".tar.gz", ".tgz")):
                pooch.Untar(extract_dir=".")(str(path), "download", None)
                path.unlink()
        return partial.rename(folder)

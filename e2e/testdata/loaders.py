"""Usage: loaders.py make|read FORMAT DIR

make writes a dataset in a format. read reads it as training code does, and
prints a count and a digest, which must be the same on every copy.
"""

import gzip
import hashlib
import io
import os
import random
import subprocess
import sys

FASHION = "/usr/share/datasets/fashion-mnist/"


def samples(count=600, size=6000):
    rng = random.Random(1)
    return [rng.randbytes(size) for _ in range(count)]


def shuffled(count):
    return random.Random(2).sample(range(count), count)


def matrix():
    import numpy

    return numpy.frombuffer(b"".join(samples()), "uint8").reshape(600, -1)


def make_h5py():
    import h5py

    with h5py.File("data.h5", "w") as f:
        f.create_dataset("x", data=matrix(), chunks=(8, 6000), compression="gzip")


def read_h5py():
    import h5py

    with h5py.File("data.h5", "r") as f:
        for i in shuffled(len(f["x"])):
            yield f["x"][i].tobytes()


def make_lmdb():
    import lmdb

    with lmdb.open("db", map_size=16 << 20) as env, env.begin(write=True) as txn:
        for i, sample in enumerate(samples()):
            txn.put(b"%d" % i, sample)


def read_lmdb():
    import lmdb

    with lmdb.open("db", readonly=True, lock=False) as env, env.begin() as txn:
        for i in shuffled(txn.stat()["entries"]):
            yield txn.get(b"%d" % i)


def make_memmap():
    import numpy

    numpy.save("large.npy", matrix())
    numpy.save("small.npy", matrix()[:20])


def read_memmap():
    import numpy

    for name, mode in ("large.npy", "r"), ("small.npy", "r"), ("large.npy", "c"):
        rows = numpy.load(name, mmap_mode=mode)
        if mode == "c":
            rows[::7] = 1
        for i in shuffled(len(rows)):
            yield rows[i].tobytes()


def make_sqlite():
    import sqlite3

    with sqlite3.connect("data.db") as db:
        db.execute("create table samples (id integer primary key, data blob)")
        db.executemany("insert into samples values (?, ?)", enumerate(samples()))


def read_sqlite():
    import sqlite3

    for uri in "file:data.db", "file:data.db?mode=ro":
        db = sqlite3.connect(uri, uri=True)
        assert db.execute("pragma integrity_check").fetchone() == ("ok",)
        for i in shuffled(600):
            yield db.execute("select data from samples where id = ?", (i,)).fetchone()[0]


def make_shards():
    import tarfile

    for shard, count in enumerate((600, 50)):
        with tarfile.open(f"shard-{shard}.tar", "w") as tar:
            for i, sample in enumerate(samples(count)):
                member = tarfile.TarInfo(f"{i}.jpg")
                member.size = len(sample)
                tar.addfile(member, io.BytesIO(sample))


def read_shards():
    import tarfile

    for name in sorted(os.listdir()):
        with tarfile.open(name, "r|") as tar:
            for member in tar:
                yield tar.extractfile(member).read()


def make_environment():
    import glob
    import shutil
    import venv

    import lmdb

    venv.create("env", symlinks=False)
    (packages,) = glob.glob("env/lib/*/site-packages")
    shutil.copytree(lmdb.__path__[0], packages + "/lmdb", ignore=shutil.ignore_patterns("__pycache__"))


def read_environment():
    # The interpreter, a package and its compiled extension all come from the directory.
    code = "import os, lmdb.cpython as m; print(os.path.relpath(m.__file__), m.version())"
    out = subprocess.check_output([os.path.abspath("env/bin/python"), "-B", "-c", code])
    assert out.startswith(b"env/"), out
    yield out


def make_images():
    from PIL import Image

    pixels = gzip.open(FASHION + "t10k-images-idx3-ubyte.gz").read()[16:]
    labels = gzip.open(FASHION + "t10k-labels-idx1-ubyte.gz").read()[8:]
    for i, label in enumerate(labels[:1000]):
        os.makedirs(str(label), exist_ok=True)
        Image.frombytes("L", (28, 28), pixels[784 * i : 784 * (i + 1)]).save(f"{label}/{i}.png")


def read_images():
    import torch
    import torchvision

    torch.manual_seed(1)
    images = torchvision.datasets.ImageFolder(".", torchvision.transforms.ToTensor())
    for batch, labels in torch.utils.data.DataLoader(images, 50, shuffle=True, num_workers=2):
        yield batch.numpy().tobytes() + labels.numpy().tobytes()


if __name__ == "__main__":
    action, name, directory = sys.argv[1:]
    os.chdir(directory)
    items = globals()[f"{action}_{name}"]()
    if action == "read":
        items = list(items)
        assert items
        print(len(items), hashlib.sha256(b"".join(items)).hexdigest())

"""A secret is found in an image's layers however the daemon has compressed them."""

import bz2
import gzip
import io
import lzma
import os
import tarfile

import pytest
import zstandard

from sandbox_kernel.engines.docker.images import read_contents
from sandbox_kernel.gateway.images.commit import SecretScanner

SECRET = b"the-real-value-of-the-key"


def tar(files):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as members:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            members.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def saved(layer):
    data = tar({"index.json": b"{}", "empty": b"", "blobs/sha256/a": layer, "oci-layout": b"{}"})
    return (data[start : start + 7001] for start in range(0, len(data), 7001))


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstandard.compress, lzma.compress, bz2.compress])
def test_the_secret_is_found_in_any_frame_of_a_layer(compress):
    for text, is_found in ((SECRET, True), (SECRET[:-1], False)):
        layer = tar({"noise": os.urandom(100_000), "zeros": bytes(2 << 20), "leak": text * 50})
        frames = compress(layer[:50_000]) + compress(layer[50_000:])
        assert SecretScanner([SECRET]).contains_secret(read_contents(saved(frames))) == is_found


def test_a_layer_that_cannot_be_read_is_an_error():
    with pytest.raises(OSError, match="damaged"):
        list(read_contents(saved(gzip.compress(os.urandom(10_000))[:5000])))

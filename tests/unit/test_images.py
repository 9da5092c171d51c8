"""Reading a Containerfile, and what goes into an image."""

import json
from pathlib import Path

import pytest
import trustme

from sandbox_kernel.egress.tls import CertificateAuthority
from sandbox_kernel.gateway.images import containerfile, tar_stream
from sandbox_kernel.gateway.images.commit import SecretScanner
from sandbox_kernel.gateway.images.image_store import ImageMetadata
from sandbox_kernel.policy import packages


def test_a_containerfile_is_read_up_to_its_target():
    text = "# a\nARG V\nfrom a AS One\n  run x \\\n # b\n\n  y '<<EOF' $((1<<2))\r\nCOPY --from=b c d\nFROM e\n"
    (stage,) = containerfile.parse(text, "one").stages
    assert (stage.base, stage.name) == ("a", "one")
    assert [(step.line, str(step)) for step in stage.steps] == [
        (4, "RUN x   y '<<EOF' $((1<<2))"),
        (8, "COPY --from=b c d"),
    ]
    assert len(containerfile.parse(text).stages) == 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no FROM"),
        ("RUN x", "line 1, only ARG"),
        ("FROM a b", "FROM takes"),
        ("FROM --platform=x a", "--platform"),
        ("FROM a\nRUN --mount=type=bind x", "line 2, RUN --mount"),
        ("FROM a\nRUN cat <<'EOF'\nx\nEOF", "here-documents"),
        ("FROM a\nONBUILD RUN x", "ONBUILD"),
        ("FROM a\nENV x=\\\\\n", "stray backslash"),
        ("FROM a\nARG 1=2", "variable"),
        ("# escape=`\nFROM a", "escape"),
        ("FROM a\n" * 251, "250 instructions"),
        ("FROM a\nRUN " + "x" * 60_001, "60,000 bytes"),
    ],
    ids=lambda text: text[:20],
)
def test_what_cannot_be_built_is_named(text, words):
    with pytest.raises(ValueError, match=words):
        containerfile.parse(text)


def test_variables_are_filled_in_as_docker_does():
    values = {"A": "a b", "E": ""}
    for word, expected in {
        "$A-${A}$U": "a b-a b",
        "'$A'\\$A\"$A '\\$\"": "$A$Aa b '$",
        "${E:-x}${E-x}${U-${A}}": "xa b",
        "${A:+x}${E:+y}${E+z}": "xz",
    }.items():
        assert containerfile.expand(word, values) == expected
    for word, known in (("${A%b}", values), ("$A" * 1000, {"A": "x" * 1000})):
        with pytest.raises(ValueError):
            containerfile.expand(word, known)


def test_the_last_pattern_that_fits_decides():
    is_left_out = tar_stream.matcher(["data", "**/*.log", "!data/keep", "/top"])
    paths = ["data", "data/a/b", "data/keep/x", "a/b.log", "top", "a/top", "database"]
    assert list(filter(is_left_out, paths)) == ["data", "data/a/b", "a/b.log", "top"]


def test_a_system_package_is_only_ever_a_name():
    for name in (
        "g++",
        "libc6:amd64",
        "curl=7.88.1-10+deb12u5",
        "vim/bookworm-backports",
        "py3-pip@edge",
        "so:libz.so.1",
    ):
        assert packages.system_package(f" {name}") == name
    for name in ("./a", "/a", "a.deb", "a.apk", "a-", "a*", "~na", "https://a.test/a", "a/../b", "a;b"):
        with pytest.raises(ValueError):
            packages.system_package(name)


def test_the_sieve_finds_what_spans_two_pieces_and_any_sandboxs_authority():
    scanner, ours = SecretScanner({b"the secret"}), CertificateAuthority().certificate
    assert scanner.first_finding([b"x" * 300_000 + b"the se", b"cret"]) == "a secret"
    assert "authority" in scanner.first_finding([json.dumps(ours).encode()])
    assert scanner.first_finding([b"the", b" sandbox-secret-", trustme.CA().cert_pem.bytes()]) is None


def test_the_first_format_of_the_label_is_read():
    about = ImageMetadata.decode((Path(__file__).parents[1] / "formats/image-label-1.txt").read_text().strip())
    assert (about.kind, about.base, about.installs, about.grown) == ("derived", "notebook", 2, 4096)
    about.format = 2
    assert (ImageMetadata.decode(about.encode()), ImageMetadata.decode("not base 32")) == (None, None)

"""The manual's examples run as written, but for their ports, and its links lead somewhere.

An example that needs the reader's own files, or a package that the tests lack, has the line
`<!-- not run: REASON -->` just above it. Only its syntax and its flags are checked.
"""

import json
import re
import shlex
import subprocess
from pathlib import Path

import grpc
import pytest
from google.protobuf import json_format, message_factory

from lockstep.cli import main
from lockstep.settings import DEFAULT_DRAFT, parse_settings
from lockstep.v1 import generator_pb2, tokenizer_pb2
from tests.support.stack import serve

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language, also_not_run=False):
    pattern = rf"^(<!-- not run: [^\n]+ -->\n+)?```{language}\n(.*?)^```"
    found = re.findall(pattern, page.read_text("utf-8"), re.M | re.S)
    return [code for not_run, code in found if also_not_run or not not_run]


def commands(program, also_not_run=False):
    """Every line of the manual's shell examples that runs the program."""
    scripts = (it.replace("\\\n", "") for page in PAGES for it in blocks(page, "sh", also_not_run))
    lines = [line for script in scripts for line in script.splitlines()]
    found = [line for line in lines if line.startswith(f"{program} ")]
    assert found, f"no example runs {program}"
    return found


@pytest.fixture(scope="module")
def here():
    """Starts a server, and gives a function that points an example at it."""
    with serve(DEFAULT_DRAFT) as stack:
        addresses = {"8000": stack.url, "50051": stack.tokenizer, "50052": stack.generator}
        ports = {usual: address.rpartition(":")[2] for usual, address in addresses.items()}

        def here(example):
            return re.sub(r"(?<=:)(8000|50051|50052)\b", lambda it: ports[it[0]], example)

        yield here


@pytest.mark.parametrize(
    "page", [it for it in PAGES if blocks(it, "python")], ids=lambda it: it.name
)
def test_python(here, page, capsys):
    exec(compile(here("\n".join(blocks(page, "python"))), page, "exec"), {"__name__": "example"})
    assert capsys.readouterr().out.strip()


def test_python_that_is_not_run_compiles():
    examples = [(it, page) for page in PAGES for it in blocks(page, "python", also_not_run=True)]
    assert all(compile(code, page, "exec") for code, page in examples)


@pytest.mark.parametrize(
    "page",
    [it for it in PAGES if re.search(r"\b(Async)?Client\(", "".join(blocks(it, "python")))],
    ids=lambda it: it.name,
)
def test_a_page_starts_the_server_where_its_client_looks(page):
    """A plain `lockstep serve` gives the gRPC services free ports."""
    shell = "".join(blocks(page, "sh", also_not_run=True))
    assert "--tokenizer-port 50051 --generator-port 50052" in shell


@pytest.mark.parametrize("line", commands("curl"))
def test_curl(here, line):
    reply = subprocess.run(here(line), shell=True, capture_output=True, check=True).stdout
    assert json.loads(reply)["usage"]["completion_tokens"]


@pytest.mark.parametrize("line", commands("grpcurl"))
def test_grpcurl(here, line):
    """Makes the call that grpcurl would."""
    *_, body, address, path = shlex.split(here(line))
    service, _, name = path.removeprefix("lockstep.v1.").partition("/")
    services = {
        **tokenizer_pb2.DESCRIPTOR.services_by_name,
        **generator_pb2.DESCRIPTOR.services_by_name,
    }
    request = message_factory.GetMessageClass(services[service].methods_by_name[name].input_type)()
    with grpc.insecure_channel(address) as channel:
        call = channel.unary_stream(f"/{path}")
        assert any(list(call(json_format.Parse(body, request).SerializeToString(), timeout=60)))


@pytest.mark.parametrize("line", commands("lockstep", also_not_run=True))
def test_the_flags_exist(line):
    _, command, *arguments = shlex.split(line, comments=True)
    settings = parse_settings(command, arguments, {})
    assert settings.model or settings.url or command == "gateway"


def test_the_audit_passes_on_real_weights(here, capsys):
    main(shlex.split(here(commands("lockstep check")[0]), comments=True)[1:])
    assert re.search(r"\n\d+ pass\n$", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings
            ]

from dataclasses import fields
from pathlib import Path

import pytest

from lockstep._service.commands import service_environment
from lockstep.settings import (
    DEFAULT_DRAFT,
    DEFAULT_MODEL,
    Settings,
    flag_name,
    parse_settings,
    settings_from_keywords,
    settings_of,
)


def test_each_command_has_its_own_port():
    ports = [parse_settings(it, ["m"], {}).port for it in ("serve", "tokenizer", "generator")]
    assert [*ports, parse_settings("gateway", [], {}).port] == [8000, 50051, 50052, 8000]


def test_the_default_draft_comes_only_with_the_default_model():
    default = parse_settings("serve", [], {})
    assert (default.model, default.draft) == (DEFAULT_MODEL, DEFAULT_DRAFT)
    assert parse_settings("serve", ["--draft", "d"], {}).draft == "d"
    assert parse_settings("serve", ["m"], {}).draft is None
    assert parse_settings("serve", [], {"LOCKSTEP_MODEL": "m"}).draft is None


def test_a_flag_beats_a_variable_and_an_empty_variable_is_unset():
    environ = {"LOCKSTEP_THREADS": "x", "LOCKSTEP_SPECULATE": "0", "LOCKSTEP_MAX_LOGPROBS": ""}
    settings = parse_settings("generator", ["m", "--threads", "2"], environ)
    assert (settings.threads, settings.speculate, settings.max_logprobs) == (2, 0, 20)


def test_addresses_may_be_repeated_or_joined_with_commas():
    argv = ["--generator=a:1", "--generator=b:2,c:3"]
    settings = parse_settings("gateway", argv, {"LOCKSTEP_TOKENIZER": "d:4,[::1]:5"})
    assert (settings.generator, settings.tokenizer) == ("a:1,b:2,c:3", "d:4,[::1]:5")


def test_the_api_key_is_never_quoted(capsys):
    assert "sesame" not in repr(parse_settings("gateway", ["--api-key=sesame"], {}))
    for wrong in ("open sesame", ""):
        with pytest.raises(SystemExit, match="2"):
            parse_settings("gateway", [f"--api-key={wrong}"], {})
    assert "sesame" not in capsys.readouterr().err


def test_a_command_ignores_the_variables_of_others():
    assert parse_settings("gateway", [], {"LOCKSTEP_THREADS": "x"}).threads is None


@pytest.mark.parametrize(("text", "value"), [("1", True), ("True", True), ("no", False)])
def test_switches(text, value):
    assert parse_settings("serve", [], {"LOCKSTEP_NO_PREFIX_CACHE": text}).no_prefix_cache is value


@pytest.mark.parametrize(
    ("argv", "environ", "words"),
    [
        (["--port", "65536"], {}, "--port: '65536' is not an integer from 1 to 65535"),
        (["--speculate", "33"], {}, "from 0 to 32"),
        (["--speculate", "²"], {}, "auto, off or a number"),
        (["--dtype", "int8"], {}, "one of auto, bfloat16"),
        (["--max-log", "5"], {}, "unrecognized"),
        (["--lora", "folder"], {}, "--lora: 'folder' is not NAME=PATH"),
        (["--lora=a=x", "--lora=a=y"], {}, "--lora: the name 'a' is given to two adapters"),
        ([], {"LOCKSTEP_LORA": '{"a": 1}'}, "does not give each name a path"),
        ([], {"LOCKSTEP_PORT": "tcp://svc:80"}, "LOCKSTEP_PORT: 'tcp://svc:80'"),
        ([], {"LOCKSTEP_NO_PREFIX_CACHE": "maybe"}, "LOCKSTEP_NO_PREFIX_CACHE"),
    ],
)
def test_a_wrong_value_is_named(argv, environ, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_settings("serve", argv, environ)
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    "url", ["localhost:8000", "http://a:99999", "http://me:secret@a", "ftp://a"]
)
def test_check_refuses_what_is_not_a_plain_url(url):
    with pytest.raises(SystemExit, match="2"):
        parse_settings("check", [url], {})


@pytest.mark.parametrize("service", ["tokenizer", "generator", "gateway"])
def test_every_default_survives_the_trip_to_a_child(service):
    settings = Settings(model="m")
    parsed = parse_settings(service, [], service_environment(service, settings, {}))
    assert all(
        getattr(parsed, it.name) == getattr(settings, it.name) for it in settings_of(service)
    )


def test_adapters_reach_a_child_whatever_their_paths_hold():
    adapters = (("a", "runs/lr=1,r=2"), ("org/b", "é x"))
    settings = parse_settings("serve", [f"--lora={name}={path}" for name, path in adapters], {})
    assert settings.lora == adapters
    environment = service_environment("generator", settings, {})
    assert parse_settings("generator", [], environment).lora == adapters
    assert parse_settings("serve", [], {"LOCKSTEP_LORA": "a=x,b=y"}).lora == (
        ("a", "x"),
        ("b", "y"),
    )


@pytest.mark.parametrize("lora", [{"a": Path("x")}, ["a=x"], "a=x", [("a", "x")]])
def test_keywords_are_read_as_flags_are(lora):
    keywords = {"lora": lora, "allow_updates": True, "speculate": 3, "draft": None}
    expected = Settings(lora=(("a", "x"),), allow_updates=True, speculate=3)
    assert settings_from_keywords(["generator"], keywords) == expected


def test_a_wrong_keyword_is_named():
    with pytest.raises(ValueError, match="threads: '0' is not an integer from 1"):
        settings_from_keywords(["generator"], {"threads": 0})
    with pytest.raises(TypeError, match="no setting 'max_n'"):
        settings_from_keywords(["generator"], {"max_n": 1})


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ("m -i a", "give -o"),
        ("-i a -o b", "give a MODEL"),
        ("m --url http://a -i a -o b", "not both"),
        ("--url http://a -i a -o b --quantize int8", "--quantize does nothing with --url"),
    ],
)
def test_batch_needs_two_files_and_one_source_of_answers(argv, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_settings("batch", argv.split(), {})
    assert words in capsys.readouterr().err


def test_a_model_or_a_url_among_the_flags_beats_the_other_in_a_variable():
    environ = {"LOCKSTEP_MODEL": "m", "LOCKSTEP_URL": "http://a"}
    for argv, expected in (("n", ("n", "")), ("--url=http://b", ("", "http://b"))):
        settings = parse_settings("verify", [argv, "-i", "a", "-o", "b"], environ)
        assert (settings.model, settings.url) == expected


def documented(setting):
    name = setting.name.upper() if setting.name in ("model", "url") else flag_name(setting.name)
    default = f"`{setting.default}`" if setting.default else ""
    commands = ", ".join(setting.metadata["commands"])
    return f"| `{name}` | {commands} | {default} | {setting.metadata['help']} |"


def test_the_manual_lists_every_setting():
    page = (Path(__file__).parents[1] / "docs" / "settings.md").read_text(encoding="utf-8")
    rows = [line for line in page.splitlines() if line.startswith(("| `--", "| `MODEL", "| `URL"))]
    assert rows == [documented(setting) for setting in fields(Settings)]

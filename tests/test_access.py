"""The API key and TLS, on HTTP and on gRPC."""

import ssl
from dataclasses import replace

import grpc
import httpx
import pytest
import trustme

from lockstep import Client
from lockstep._service.access import server_identity
from lockstep._service.startup import StartupError
from lockstep.errors import AuthenticationError, UnavailableError
from lockstep.probe import is_serving
from lockstep.settings import Settings
from lockstep.v1 import generator_pb2, tokenizer_pb2
from tests.support.scripted_gateway import COMPLETIONS, error_of, gateway_over
from tests.support.scripted_stack import scripted_stack
from tests.support.tokenizers import write_byte_level_tokenizer

KEY = "sesame"
BODY = {"prompt": "Hi", "max_tokens": 1}


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("locked")
    with scripted_stack(folder, write_byte_level_tokenizer, api_key=KEY) as stack:
        yield stack


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A certificate for one name and no address, its authority, and a stranger's."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    issued = authority.issue_cert("services.test")
    pems = {
        "cert": issued.cert_chain_pems[0],
        "key": issued.private_key_pem,
        "ca": authority.cert_pem,
        "stranger": trustme.CA().cert_pem,
    }
    for name, pem in pems.items():
        pem.write_to_path(folder / name)
    return {name: str(folder / name) for name in pems}


@pytest.mark.parametrize("header", [None, "Bearer", "Bearer sesam", "Bearer sesame2", KEY, b"\xff"])
def test_the_gateway_wants_the_key_for_all_but_health(locked, header):
    headers = {"authorization": header} if header else {}
    with gateway_over(locked) as gateway:
        assert gateway.http.get("/health", headers=headers).status_code == 200
        for path in (COMPLETIONS, "/v1/models", "/metrics", "/openapi.json", "/health/../metrics"):
            response = gateway.http.get(path, headers=headers)
            assert error_of(response, 401)["code"] == "invalid_api_key"
            assert response.headers["www-authenticate"] == "Bearer"
        right = {"authorization": f"bearer {KEY}"}
        assert gateway.http.post(COMPLETIONS, json=BODY, headers=right).status_code == 200


@pytest.mark.parametrize("metadata", [(), (("authorization", "Bearer sesam"),)])
def test_every_grpc_method_wants_the_key_but_health(locked, metadata):
    for name, module in {"tokenizer": tokenizer_pb2, "generator": generator_pb2}.items():
        (service,) = module.DESCRIPTOR.services_by_name.values()
        paths = [f"/{service.full_name}/{method.name}" for method in service.methods]
        paths.append("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
        with grpc.insecure_channel(locked.addresses[name]) as channel:
            for path in paths:
                with pytest.raises(grpc.RpcError) as refusal:
                    channel.unary_unary(path)(b"", metadata=metadata)
                assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        assert is_serving(locked.addresses[name])


def test_a_key_that_the_services_refuse_is_not_the_http_callers_fault(locked):
    with Client(**locked.addresses, api_key="wrong") as client, pytest.raises(AuthenticationError):
        client.generate("Hi")
    with gateway_over(locked, api_key=None) as gateway:
        assert error_of(gateway.post(COMPLETIONS, BODY), 503)["code"] == "service_unauthenticated"


def test_tls_from_end_to_end_checks_the_name_that_was_given(tmp_path, files, monkeypatch):
    async def resolve(address):
        return [address.replace("services.test", "127.0.0.1")]

    monkeypatch.setattr("lockstep.client._replicas.discovery.resolve", resolve)
    tls = {"tls_cert": files["cert"], "tls_key": files["key"]}
    with scripted_stack(tmp_path, write_byte_level_tokenizer, **tls) as stack:
        plain = stack.addresses
        named = {name: it.replace("127.0.0.1", "services.test") for name, it in plain.items()}
        with gateway_over(stack, **named, tls_ca=files["ca"]) as gateway:
            url = gateway.http.base_url.copy_with(scheme="https", path=COMPLETIONS)
            trusting = ssl.create_default_context(cafile=files["ca"])
            with httpx.Client(verify=trusting, trust_env=False, timeout=60) as https:
                reply = https.post(url, json=BODY, extensions={"sni_hostname": "services.test"})
            assert reply.json()["usage"]["completion_tokens"] == 1
        for addresses, ca in ((named, None), (named, files["stranger"]), (plain, files["ca"])):
            with Client(**addresses, tls_ca=ca) as client, pytest.raises(UnavailableError):
                client.info()
        assert is_serving(plain["generator"], files["ca"], "services.test")
        assert not is_serving(plain["generator"])


def test_wrong_tls_files_are_one_sentence(files):
    right = Settings(tls_cert=files["cert"], tls_key=files["key"])
    for wrong in ({"tls_key": None}, {"tls_key": "no such file"}, {"tls_cert": files["stranger"]}):
        with pytest.raises(StartupError, match="--tls-cert and --tls-key"):
            server_identity(replace(right, **wrong))

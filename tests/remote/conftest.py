import os
import socket

import pytest

from tests.support.hub_server import TOKEN, HubServer
from tests.support.s3_server import S3Server


@pytest.fixture(autouse=True)
def only_loopback(lab, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    closed = socket.socket()
    closed.bind(("127.0.0.1", 0))
    nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
    lab.env |= {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": nowhere,
        "AWS_ACCESS_KEY_ID": "not-a-real-id",
        "AWS_SECRET_ACCESS_KEY": "not-a-real-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "HF_ENDPOINT": nowhere,
        "HF_HOME": str(lab.path.parent / "hf"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    with closed:
        yield


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    yield server
    server.close()


@pytest.fixture
def s3(lab, s3_server, only_loopback):
    s3_server.mend()
    s3_server.new_bucket()
    lab.env["AWS_ENDPOINT_URL"] = s3_server.url
    return s3_server


@pytest.fixture
def hub(lab, only_loopback):
    with HubServer() as server:
        lab.env |= {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HUB_OFFLINE": "0"}
        yield server

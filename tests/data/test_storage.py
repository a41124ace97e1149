"""Datasets on an S3 server of the test's own, on loopback."""

import json
import os
import subprocess
import sys
from itertools import islice

import boto3
import pytest
import torch
from moto.server import ThreadedMotoServer

from dfm.errors import UserError
from dfm.reports.inspection import inspect
from tests.support.stored import loader_for, write_numbered


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "MSC_"))]:
            patch.delenv(name)
        settings = {
            "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        client = boto3.client("s3")
        client.create_bucket(Bucket="dfm-test")
        yield client
    server.stop()


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("storage") / "data", 12)


def upload(s3, folder, prefix):
    for file in filter(lambda file: file.is_file(), folder.rglob("*")):
        s3.put_object(Bucket="dfm-test", Key=f"{prefix}/{file.relative_to(folder)}", Body=file.read_bytes())
    return f"s3://dfm-test/{prefix}"


def tokens(path):
    batches = islice(loader_for(path).batches(1, 0, 1), 4)
    return torch.cat([pack.tokens for batch in batches for pack in batch.packs.values()])


def test_a_bucket_gives_the_same_packs_as_a_disk(s3, local):
    url = upload(s3, local, "sets/clips")
    assert torch.equal(tokens(url + "/"), tokens(local))
    assert inspect(url) == inspect(local) | {"path": url}
    s3.put_object(Bucket="dfm-test", Key="blends/one.yaml", Body="splits: {train: {path: ../sets/clips}}")
    assert torch.equal(tokens("s3://dfm-test/blends/one.yaml"), tokens(local))


def test_energons_profiles_work_too(s3, local, tmp_path):
    upload(s3, local, "profiled")
    provider = {"type": "s3", "options": {"base_path": "dfm-test", "endpoint_url": s3.meta.endpoint_url}}
    (tmp_path / "msc.json").write_text(json.dumps({"profiles": {"store": {"storage_provider": provider}}}))
    command = [sys.executable, "-m", "dfm", "inspect", "msc://store/profiled", "--json"]
    output = subprocess.check_output(command, env=os.environ | {"MSC_CONFIG": str(tmp_path / "msc.json")})
    assert json.loads(output)["samples"] == 12


def test_faults_in_a_bucket_are_named(s3, local):
    with pytest.raises(UserError, match="s3://dfm-test/absent is not a prepared dataset"):
        loader_for("s3://dfm-test/absent")
    url = upload(s3, local, "damaged")
    (shard,) = local.glob("shards/*.tar")
    s3.put_object(Bucket="dfm-test", Key=f"damaged/shards/{shard.name}", Body=shard.read_bytes()[:3000])
    with pytest.raises(UserError, match=shard.name):
        tokens(url)


def test_an_unknown_kind_of_url_is_named():
    with pytest.raises(UserError, match="cannot read nowhere://data"):
        loader_for("nowhere://data")

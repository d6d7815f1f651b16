from pathlib import Path

import pytest

from lit_ppo.support.errors import BadInput, one_line
from lit_ppo.support.sharing import remember_secrets, shareable

SECRET_KEYS = "api_key apiKey X-API-Key OPENAI_API_KEY password db_pass hf_token token client_secret Authorization"
SECRET_KEYS += " license_key aws_secret_access_key openai_key cookie credentials slack_webhook_url"
SECRET_KEYS += " api_key_prod token_id dbpassword credentials_json auth_header passcode github_pat"


@pytest.mark.parametrize("key", SECRET_KEYS.split())
def test_a_secret_is_known_by_its_key_at_any_depth(key):
    assert shareable({"a": [{key: "hunter"}]}) == {"a": [{key: "<secret>"}]}


@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens": 1_000_000, "token_dim": 16, "has_key": True, "keyboard": "qwerty", "monkey": "tall"},
        {"obs_key": "image", "critic_keys": ["state"], "info_keys": {"key": "sum"}, "passes": 10, "api_key": None},
        {"agent_key": "agent", "key": "red", "pad_token": "<pad>", "sig": [0.1, 0.2], "prim": "/World/envs/Robot"},
        {"env": "ALE/Pong-v5", "id": "ale_py:ALE/Pong-v5", "map": "maps/easy.txt", "topic": "/cmd_vel"},
        {"url": "https://example.org:8080/levels/3?size=5", "desc": ["S/F", "|\\G"], "mail": "a@example.org"},
    ],
)
def test_ordinary_settings_stay(settings):
    assert shareable(settings) == settings


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("postgresql://ann:p@ss/w0rd@db/study", "postgresql://<secret>@db/study"),
        ("https://ghp_abc@example.org/repo", "https://<secret>@example.org/repo"),
        ("ann:hunter@db:5432", "<secret>@db:5432"),
        (
            "https://example.org/v1?size=3&key=abc&sig=x#token=y",
            "https://example.org/v1?size=3&key=<secret>&sig=<secret>",
        ),
        ("https://example.org/hooks/T01/a1B2c3D4e5F6g7H8i9J0k1L2", "https://example.org/hooks/T01/<secret>"),
        ("Server=db;Password=hunter;Port=1", "Server=db;Password=<secret>;Port=1"),
        ("sim --token abc --size 3", "sim --token <secret> --size 3"),
        ("https://example.org/?code=abc", "https://example.org/?code=<secret>"),
        ("host:/home/ann/maps", "host:<path>"),
        ("out/url=tcp%3A%2F%2Fann%3Ahunter%40db/1", "out/url=tcp://<secret>@db/1"),
        ("Authorization: Bearer abc", "Authorization: <secret>"),
        (
            "--data.env_kwargs={api_key: abc, token: def, n: 1}",
            "--data.env_kwargs={api_key: <secret>, token: <secret>, n: 1}",
        ),
        ('{"token": "abc"}', '{"token": <secret>}'),
        ("/home/ann/my maps/easy.txt", "<path>/easy.txt"),
        ("~/runs/ann", "<path>"),
        ("C:\\Users\\ann\\maps", "<path>"),
        ("--init_from=/scratch/ann/last.ckpt", "--init_from=<path>/last.ckpt"),
        ("sqlite:////home/ann/study.db", "sqlite://<path>/study.db"),
    ],
)
def test_text(text, shared):
    assert shareable(text) == shared


def test_pairs_and_keys():
    given = {"headers": [["Authorization", "Bearer abc"]], "/home/ann/a.txt": 1}
    assert shareable(given) == {"headers": [["Authorization", "<secret>"]], "<path>/a.txt": 1}


def test_a_command_line():
    words = ["fit", "--data.env_kwargs.api_key", "abc", "--data.passes", "3"]
    assert shareable(words) == ["fit", "--data.env_kwargs.api_key", "<secret>", "--data.passes", "3"]


def test_a_message_names_its_file_but_neither_its_owner_nor_a_secret_that_an_env_quotes(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    remember_secrets({"env_kwargs": {"api_key": "quoted-by-an-env"}})
    text = f"{Path.cwd()}/a.yaml, /home/ann/b.yaml and /data/c.yaml: unknown key: quoted-by-an-env"
    assert str(BadInput(text)) == "a.yaml, ~/b.yaml and /data/c.yaml: unknown key: <secret>"
    assert str(BadInput(one_line(KeyError("gamma")))) == "KeyError: 'gamma'"
    assert one_line(OSError("cannot reach redis://:hunter@db")) == "OSError: cannot reach redis://<secret>@db"

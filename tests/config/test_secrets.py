import pytest

from rigfit.config import MASK, mask, mask_argv, mask_env
from tests.support.configs import load, refusal, with_model


def shown(arguments, settings="", **environ):
    config = load(with_model(settings, f"cmd: |\n  x ${{PORT}} {arguments}"), **environ)
    entry, secrets = config.models["a"], config.secrets
    return mask_argv(entry.argv, secrets)[2:], mask(entry.cmd, secrets), mask_env(entry.env, secrets)


@pytest.mark.parametrize("secret", ["k1", "s3cret", "Zm9v/bar+baz-0123456789=="])
@pytest.mark.parametrize(
    "arguments",
    [
        "--api-key {}",
        "--api_key={}",
        "--api-key '{}' -v",
        "-hft {}",
        "-e HF_TOKEN={} image",
        "--env=DB_PASSWORD={}",
        "-c 'OPENAI_API_KEY={} y'",
        '-c "y --hf-token {} -v"',
        "-H 'Authorization: Bearer {}'",
        """--config '{{"api_key": "{}"}}'""",
        "--url 'https://h/p?token={}&a=b'",
    ],
)
def test_a_secret_in_a_command_is_masked_and_nothing_else_is(arguments, secret):
    argv, text, _ = shown(arguments.format(secret))
    assert text == f"x ${{PORT}} {arguments.format(MASK)}\n"
    assert secret not in " ".join(argv)
    assert MASK in " ".join(argv)


def test_secrets_are_found_in_every_place_that_holds_them():
    config = load(
        """
        macros: {upstream_key: from-macro, root: /models}
        apiKeys: [client]
        fleetKey: fleet
        peers: {p: {proxy: "http://me:peer-pass@p", apiKey: peer}}
        engines: {vllm: {source: "https://me:git-pass@g/r.git", env: [WANDB_API_KEY=engine]}}
        hosts: {h: {engines: {vllm: {command: run --token host}}}}
        models:
          a: {cmd: "x ${PORT} ${env.MY_TOKEN} ${env.HOME}", cmdStop: y --password stop, env: [HF_TOKEN=hub]}
          b: {model: o/r, args: "--api-key one,two"}
        """,
        MY_TOKEN="variable",
        HOME="/home/me",
    )
    expected = "from-macro client fleet peer-pass peer git-pass engine host variable stop hub one,two one two"
    assert config.secrets == set(expected.split())


@pytest.mark.parametrize(
    "arguments",
    [
        "--max-num-batched-tokens 4096 --tokenizer /m/tok --tokenizer-mode auto --max-tokens=10",
        "--api-key-file /run/keys --ssl-keyfile k.pem --ssl-key-file k.pem -e SSH_KEY=/home/me/id",
        "--eos-token end --override-kv tokenizer.ggml.add_bos_token=bool:false --cache-type-k q8_0 --keep 10",
        "-e HF_TOKEN -e HF_HUB_DISABLE_IMPLICIT_TOKEN=1 -e TOKENIZERS_PARALLELISM=false --pass-through yes",
        """--speculative-config '{"num_speculative_tokens": 5}' ssh://me@host:22/path /m/task-0123456789-0123456789""",
    ],
)
def test_ordinary_values_are_no_secrets(arguments):
    assert load(with_model("", f"cmd: |\n  x ${{PORT}} {arguments}")).secrets == set()


def test_a_weak_secret_does_not_mangle_values_that_resemble_it():
    argv, _, env = shown("--api-key 4096 -c 4096 --token qwen -m /m/qwen/qwen.gguf", "env: [A_TOKEN=qwen, N=4096]")
    assert argv == ("--api-key", MASK, "-c", "4096", "--token", MASK, "-m", "/m/qwen/qwen.gguf")
    assert env == (f"A_TOKEN={MASK}", "N=4096")


def test_a_long_secret_is_masked_wherever_it_turns_up_in_a_log():
    assert mask("GET /a/0123456789abcdef.json", {"0123456789ab", "0123456789abcdef"}) == f"GET /a/{MASK}.json"


def test_no_secrets_means_no_masking():
    assert mask_argv(["--api-key", "k"], frozenset()) == ("--api-key", "k")


def test_errors_warnings_and_repr_show_no_key():
    assert "hunter2" not in str(refusal("apiKeys: [hunter2 x]"))
    assert "hunter2" not in str(refusal("apiKeys: hunter2"))
    assert "hunter2" not in str(refusal("startPort: ${env.KEY}", KEY="hunter2"))
    config = load("apiKeys: [hunter2]\nlogLevel: hunter2", "peers: {p: {proxy: 'http://p', apiKey: hunter2}}")
    assert config.findings
    assert "hunter2" not in repr(config)

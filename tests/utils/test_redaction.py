"""Secret redaction in quoted source lines. All credentials are synthetic."""

import random
import string

import pytest

from fleet.utils.redaction import extract_redacted_line, redact_parser_error, redact_text

# A made-up secret. A dictionary word is the hardest case, because only its context identifies it.
SECRET = "swordfish"
SECRET_TEMPLATES = [
    "RAY_AUTH_TOKEN={} ray start",
    "export RAY_REDIS_PASSWORD='one two {}'",
    "ENV RAY_API_KEY {}",
    "RAY_SOMETHING={} ray start",
    'RAY_PASS=${{RAY_PASS:-"{}"}}',
    "RAY_SOMETHING=${{OTHER:-{}}}",
    "ray start --redis-password={} --head",
    "ray start --redis-password {} --head",
    'run(["ray", "start", "--redis-password", "{}"])',
    'ray.init(address="auto", _redis_password="{}")',
    'ray_token: str = "{}"',
    'os.environ["RAY_TOKEN"] = "{}"',
    'os.getenv("RAY_TOKEN", "{}")',
    "ray_password: correct horse {}",
    "ray: {{user: ci, secret: {}, port: 1}}",
    '{{"ray": true, "apiKey": "a\\"{}"}}',
    '"!ray job submit --headers \'{{\\"Authorization\\": \\"{}\\"}}\'\\n",',
    "ray.password = {}",
    "<ray><password>{}</password></ray>",
    "ray @ https://ci:{}@example.invalid/ray.whl",
    "ray @ https://ci:a/b@{}@example.invalid/ray.whl",
    "ray @ git+https://{}@example.invalid/ray.git",
    "redis://:{}@ray-head:6379",
    "ci:{}@tcp(ray-db)/jobs",
    "https://example.invalid/ray.whl?anything={}&b=1",
    "Server=ray;Uid=ci;Pwd={};",
    "curl -H 'Authorization: Bearer {}' http://ray-head",
    "curl -H 'X-Api-Key: {}' http://ray-head",
    "curl -u ci:{} http://ray-head",
    "mysql -h ray-db -p{}",
    "redis-cli -h ray-head -a {}",
    "echo {} | docker login ray.example.invalid --password-stdin",
    'client.login("ray", "{}")',
    'get("http://ray-head", auth=("ci", "{}"))',
    "machine ray.example.invalid login ci password {}",
    "Set Ray's password to {} for now",
    "The token for Ray is: {}",
    "The password for ci is {}",
    "wandb login --relogin {} && ray start",
    "htpasswd -b users ci {}",
    "rabbitmqctl add_user ci {}",
    "redis-cli -h ray-head auth ci {}",
    "masterauth {}",
    "sqlplus ci/{}@jobs",
    "ssh-keygen -t rsa -N '{}'",
    "net user ci {} /add",
    'ConvertTo-SecureString "a;{}" -AsPlainText',
    "kubectl create secret generic ray --from-literal=redis={}",
    "docker login --password-stdin <<< {}",
    "echo {} > password.txt",
    "curl -uci:{} http://ray-head",
    "ldapsearch -x -w{}",
    "ray-db:5432:jobs:ci:{}",
    'connect("ray-db", "ci", "{}", "jobs")',
    'PlainCredentials("ci", "{}")',
    'add_argument("--redis-password", type=str, default="{}")',
    'os.environ.get("RAY_PASSWORD") or "{}"',
    'user, password = "ci", "{}"',
    'if "{}" != password:',
    "curl https://chat.example.invalid/api/webhooks/12/{}",
    "notify: https://example.invalid/hooks/{}",
    "RAY_ADDRESS=ci:{}@head",
    'COMMAND="ray start --redis-password={}"',
    'COMMAND = ["ray", "--token", "{}"]',
    "RAY_PASSWORD=$A{}",
]


@pytest.mark.parametrize("template", SECRET_TEMPLATES)
def test_secret_is_detected_by_context(template):
    assert SECRET not in redact_text(template.format(SECRET))


@pytest.mark.parametrize("secret", ["hunter22", "Tr0ub4dor", "p@ssw0rd!", "s3cr3t-value", "open-sesame-1234"])
@pytest.mark.parametrize("template", ["ray start --frob={}", "ray start --frob {}", "ray_frob: {}", 'ray.frob(x="{}")'])
def test_password_like_value_is_redacted_under_any_name(template, secret):
    assert secret not in redact_text(template.format(secret))


@pytest.mark.parametrize("alphabet", [string.ascii_letters + string.digits + "+/_-", "0123456789abcdef"])
def test_random_token_is_redacted_in_any_context(alphabet):
    rng = random.Random(0)
    for _ in range(300):
        token = "".join(rng.choices(alphabet, k=rng.randrange(32, 60)))
        redacted = redact_text(
            rng.choice(["ray {} x", "ray('{}')", "https://ray.example.invalid/hook/{}"]).format(token)
        )
        assert not any(token[offset : offset + 12] in redacted for offset in range(len(token) - 12)), redacted


def test_secret_is_redacted_at_any_truncation_offset():
    for padding in range(0, 260, 3):
        truncated_name_line = f"password='{'x ' * (padding // 2)}{SECRET}' ray"
        truncated_host_line = f"ray {'x' * padding} https://ci:{SECRET}@example.invalid"
        for line in (truncated_name_line, truncated_host_line):
            redacted = extract_redacted_line(f"above\n{line}\nbelow", 6 + line.index("ray"))
            assert "ray" in redacted
            assert f":{SECRET[:2]}" not in redacted
            assert SECRET[-3:] not in redacted


@pytest.mark.parametrize("previous_line", ["password: |", "- name: API_TOKEN", "start --token \\", "SECRET = ("])
def test_secret_on_continuation_line_is_redacted(previous_line):
    text = f"{previous_line}\n  ray-{SECRET}"
    assert extract_redacted_line(text, text.index("ray")) == "***"


@pytest.mark.parametrize(
    "line",
    [
        "eventlet = utils.get_eventlet()",
        "_target_: ray.tune.Tuner",
        "RAY_ADDRESS: ray://head:10001",
        "APP=app.ray_v2:api python --config ray_v2.yaml",
        "RAY_LOGGING_LEVEL=DEBUG",
        'MODEL_PATH=${MODEL_PATH:-"${RAY_DATA_HOME}/models/x"}',
        "ray job submit --address=http://127.0.0.1:8265 -- python -u train.py",
        "image: rayproject/ray:2.9.0-py311-cu121",
        "ray[default]==2.10.0rc1",
        "ray @ git+https://example.invalid/ray.git@main",
        "trainer = RayPPOTrainer(config=config, tokenizer=tokenizer, max_tokens=4096)",
        "# NOTE: Don't use eventlet",
        "CI: fix Ray's token handling (#123)",
        "Run wandb login on each Ray worker",
        'add_argument("--redis-password", help="for the head node")',
        "echo started > ray.log",
        "PYTHONPATH=src",
        "gcloud secrets versions access latest --secret=RAY_AUTH_TOKEN > token.txt",
        "https://example.invalid/ray/blob/0bc6ec86ffd0fc0d4e43fb339ffe0ac03ee5531b/a.py",
        "RAY_ADDRESS: ray-head-svc",
        "ray_cluster: lab-us-central2",
        "ray_accel: v5litepod-128",
        'COMMAND = ["python", "-m", "app.run"]',
        "- serviceAccount:ray-autoscaler@lab.iam.gserviceaccount.com",
        "RAY_AUTH_MODE=token uv run ray_run.py",
        "RAY_AUTH_TOKEN: ${{ secrets.RAY_AUTH_TOKEN }}",
        "ray_run.py --env_vars WANDB_API_KEY=${WANDB_API_KEY} -- python train.py",
    ],
)
def test_line_without_secret_is_quoted_unchanged(line):
    assert extract_redacted_line(f"def get_key():\n{line}", 15) == line


@pytest.mark.parametrize(
    "template",
    [
        "RAY_AUTH_TOKEN={} uv run ray_run.py",
        "ray start --redis-password={} -v",
        "ray_password: {} # for the head",
        "ray.init(token={}, address=address)",
    ],
)
def test_text_after_secret_value_is_preserved(template):
    assert redact_text(template.format(SECRET)) == template.format("***")


def test_user_name_in_auth_section_is_preserved():
    assert extract_redacted_line("auth:\n  ssh_user: ray", 18) == "ssh_user: ray"


def test_long_line_is_truncated_at_word_boundaries():
    line = f"{'before ' * 50}ray{' following' * 50}"
    words = extract_redacted_line(line, line.index("ray")).split()
    assert list(dict.fromkeys(words)) == ["…before", "before", "ray", "following", "following…"]


def test_search_term_and_pull_request_number_are_preserved():
    assert extract_redacted_line("BACKEND=eventlet", 8) == "BACKEND=eventlet"
    assert redact_text(f"Set token={SECRET} (#12)") == "Set token=*** (#12)"


def test_input_quoted_in_parser_error_is_redacted():
    assert redact_parser_error(ValueError(f"no tag '!{SECRET}'\n  {SECRET}")) == "no tag ***"


@pytest.mark.parametrize("unit", ["a=", "a:", 'x="', "\\"])
def test_minified_line_is_truncated_around_match(unit):
    line = f'x="{unit * 200_000} ray --token={SECRET} {unit * 200_000}'
    redacted = extract_redacted_line(line, line.index("ray"))
    assert len(redacted) <= 302
    assert SECRET not in redacted
    assert len(redact_text(line)) <= 2000


@pytest.mark.parametrize(
    "line",
    [
        "pin_to_ray_gpu_id=0",
        "max_token_len=1024 \\",
        "tpu_type: v5litepod-256",
        'zone = "us-east1-d"',
        'dtype="bfloat16"',
        'RAY_BACKEND="nccl"',
        "mkdir -p ray_results",
    ],
)
def test_non_secret_value_is_not_redacted(line):
    assert redact_text(line) == line


@pytest.mark.parametrize(
    "line",
    [
        '<add key="Password" value="{}"/>',
        "- {{name: REDIS_PASSWORD, value: {}}}",
        "CREATE USER ray IDENTIFIED BY '{}'",
        "curl https://hooks.example.invalid/services/T0/{}",
        "secret_id={}",
        "password_type={}",
    ],
)
def test_dictionary_word_password_is_redacted_by_context(line):
    assert "correcthorse" not in redact_text(line.format("correcthorse"))


def test_word_after_empty_assignment_is_redacted_only_for_secret_names():
    assert redact_text("RAY_ADDRESS= pytest") == "RAY_ADDRESS= pytest"
    assert redact_text("PASSWORD= correcthorse") == "PASSWORD= ***"

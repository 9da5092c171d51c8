"""What is shown in the place of a credential file, as python-dotenv reads it."""

import io
import random
import re
from pathlib import Path

import pytest
from dotenv import dotenv_values

from sandbox_kernel.policy.autorun_files import is_shown_whole
from sandbox_kernel.policy.credential_files import NOTICE, CredentialKind, kind_of, mask
from sandbox_kernel.policy.secrets import KNOWN_SCOPES, known_scope

RANDOM = "Zx81kQp0Lm4Tb7Vc2Rw9"
PEM = f"-----BEGIN PRIVATE KEY-----\nMIIE+vQ/IBADAN\n{RANDOM}\nab/cd+ef==\n-----END PRIVATE KEY-----"


def masked(data, kind=CredentialKind.DOTENV, revealed=()):
    data = data.encode() if isinstance(data, str) else data
    return mask(kind, data, lambda name, number: f"PH{number}", lambda name: name in revealed)


def loaded(text):
    return dotenv_values(stream=io.StringIO(text), interpolate=False)


@pytest.mark.parametrize(
    ("line", "shown", "key"),
    [
        ("OPENAI_API_KEY=abc", "PH1", "abc"),
        ("export  db_password = 'p w#d' # old", "PH1", "p w#d"),
        ('apiKey="a\\"b"', "PH1", 'a"b'),
        ("'SECRET_KEY'=abc # a note", "PH1", "abc"),
        ("API_KEY=abc123", "PH1", "abc123"),
        ("DB_PASSWORD=hunter", "PH1", "hunter"),
        ("DB_PASSWORD=a/b.csv", "PH1", "a/b.csv"),
        ("STRIPE_KEY=label", "PH1", "label"),
        ("TARGET_KEY=abc123", "PH1", "abc123"),
        ("TARGET_API_KEY=label", "PH1", "label"),
        ("API_TOKEN=<hunter>", "PH1", "<hunter>"),
        (f"KEY_VAULT={RANDOM}", "PH1", RANDOM),
        ("S3_KEY=ab/Cd+ef/gh", "PH1", "ab/Cd+ef/gh"),
        ("DBPASS=hunter", "PH1", "hunter"),
        ("MYSQLPWD=hunter", "PH1", "hunter"),
        ("SLACKTOKEN=abc", "PH1", "abc"),
        ("JDBC=jdbc:oracle:thin:scott/tiger@db:1521/x", "jdbc:oracle:thin:scott/PH1@db:1521/x", "tiger"),
        ("ORA='scott/ti@ger@db:1521/x'", "scott/PH1@db:1521/x", "ti@ger"),
        ("""CREDS='{"user":"a","port":1,"password":"b"}'""", '{"user": "a", "port": 1, "password": "PH1"}', "b"),
        (r'CREDS="{\"user\":\"o\'n\",\"pin\":1234}"', """{"user": "o'n", "pin": "PH1"}""", "1234"),
        ('CREDS={"token":"","other":"b"}', '{"token": "", "other": "PH1"}', "b"),
        ('CREDS={"token":null,"url":"x://a:b@c"}', '{"token": null, "url": "x://a:PH1@c"}', "b"),
        (r'CREDS={"pw":"a","user":"\ud800"}', "PH1", r'{"pw":"a","user":"\ud800"}'),
        ('API_KEYS=["abc"]', '["PH1"]', "abc"),
        ('API_KEYS={"hunter":"admin"}', "PH1", '{"hunter":"admin"}'),
        ("PGPASSWORD=1234", "PH1", "1234"),
        ("DB_PASS=./true", "PH1", "./true"),
        ("API_KEY=123456", "PH1", "123456"),
        ("AWS_ACCESS_KEY_ID=ABC", "PH1", "ABC"),
        ("AWS_SECRET_ACCESS_KEY=/a9/Jb7Kc2Ld8Me3Nf4Og5P/x", "PH1", "/a9/Jb7Kc2Ld8Me3Nf4Og5P/x"),
        (f"OPENAI={RANDOM}", "PH1", RANDOM),
        ("MY_MODEL=sk-proj-abc123def456ghi", "PH1", "sk-proj-abc123def456ghi"),
        ("HEROKU=0f8fad5b-d9cb-469f-a165-70867728950e", "PH1", "0f8fad5b-d9cb-469f-a165-70867728950e"),
        (f'CERT="{PEM}"', "PH1", PEM),
        ("TOKEN=${OTHER:-fallback}", "PH1", "${OTHER:-fallback}"),
        ("DATABASE_URL=postgres://ann:p%40ss@db:5432/x", "postgres://ann:PH1@db:5432/x", "p@ss"),
        ("DB='mysql://ann:p@s/s@db/x?a=1'", "mysql://ann:PH1@db/x?a=1", "p@s/s"),
        ("REDIS_URL=redis://:pw@cache", "redis://:PH1@cache", "pw"),
        ("GO=ann:pw@tcp(db:3306)/x", "ann:PH1@tcp(db:3306)/x", "pw"),
        (f"SENTRY_DSN=https://{RANDOM}@o1.test/2", "https://PH1@o1.test/2", RANDOM),
        (f"SLACK_URL=https://hooks.test/T1/{RANDOM}", "https://hooks.test/T1/PH1", RANDOM),
        ("FEED_URL=https://a.test/?q=1&api_key=abc&r=2", "https://a.test/?q=1&api_key=PH1&r=2", "abc"),
        ("ODBC=Server=db;UID=ann;PWD={a;b};", "Server=db;UID=ann;PWD={PH1};", "a;b"),
        ("""CONFIG='{"user": "ann", "token": "abc"}'""", '{"user": "ann", "token": "PH1"}', "abc"),
    ],
)
def test_a_key_becomes_a_placeholder_and_its_neighbours_stay(line, shown, key):
    text = f"A=1\n{line}\nB='two words'\n"
    (name,) = loaded(line)
    found = masked(text)
    assert loaded(found.text) == {"A": "1", name: shown, "B": "two words"}
    assert [(each.name, each.value) for each in found.keys] == [(name, key)]
    assert loaded(masked(text, revealed=[name]).text) == loaded(text)


def test_ordinary_settings_are_left_as_they_are():
    text = f"""# Settings for the key results. See https://docs.test/a/b
        MAX_TOKENS=1000
        TOKENIZERS_PARALLELISM=false
        USE_AUTH=true
        TOKEN_URL=https://login.test:8443/token?email=ann@a.test
        ACCESS_TOKEN_EXPIRE_MINUTES=30
        SSH_KEY=~/.ssh/id_rsa
        GOOGLE_APPLICATION_CREDENTIALS=./keys/account.json
        SORT_KEY=name
        MONKEY=george
        TARGET_KEY=label
        S3_KEY=raw/2024/sales.csv
        PAD_TOKEN=<pad>
        EOS_TOKEN=</s>
        CLS_TOKEN=[CLS]
        KEY_VAULT=myvault
        BYPASS=cache
        REPO=owner/name@feature/x
        # The password is required. The key is in the vault
        MODEL=meta-llama/Meta-Llama-3-70B-Instruct
        TENANT_ID=0f8fad5b-d9cb-469f-a165-70867728950e
        GIT_COMMIT={"a1" * 20}
        SUPABASE_URL=https://{RANDOM}.supabase.test
        DATABASE_URL=postgres://ann:${{DB_PASSWORD}}@db/x
        OTHER_KEY=${{OPENAI_API_KEY}}
        EMPTY_KEY=
        COPIED_KEY=sandbox-secret-{"a1" * 16}
        BARE
    """
    assert masked(text) is None


@pytest.mark.parametrize(
    "text",
    [
        "# OLD_KEY=canary",
        "# SSH_KEY=./a API_KEY=canary",
        "A=1 # password: canary",
        "# password is canary",
        "# The password for the old server was canary1, I think",
        "A=1 # token canary123",
        f"# it was {RANDOM}canary",
        "# postgres://ann:canary@db/x",
        'API_KEY="canary',
        'A="unclosed\nAPI_KEY="canary"',
        'A="unclosed\nAPI_KEY=canary\nC=3"',
        'PASSWORD="a"canary',
        "API_KEY: canary",
        "set API_KEY=canary",
        '$env:API_KEY = "canary"',
        f"{RANDOM}canary",
        f"{RANDOM}canary==",
        "KEY=" + PEM.replace("IBADAN", "canary"),
        PEM.replace("IBADAN", "canary"),
        "KEY=first\nKEY=canary",
    ],
)
def test_a_key_outside_any_proper_value_is_left_out(text):
    shown = masked(f"{text}\nLAST=1\n").text
    assert "canary" not in shown
    assert loaded(shown)["LAST"] == "1"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, ending):
    found = masked(ending.join(["TOKEN=abc", "", "CITY=Köln", "PASSWORD='x'"]).encode(encoding))
    assert loaded(found.text) == {"TOKEN": "PH1", "CITY": "Köln", "PASSWORD": "PH1"}
    assert [key.value for key in found.keys] == ["abc", "x"]


def test_no_arrangement_of_lines_shows_a_key_that_python_dotenv_would_load():
    parts = ["A=1", "# c", "", 'B="x', "C='y", 'z"', "export ", "=", "D=a b", "E=\\", "\t", 'F="a\\"', "G= # c"]
    keys = ["TOKEN=canary", 'TOKEN="canary"', "export TOKEN='canary' # c", "U=a://b:canary@c"]
    chance = random.Random(1)
    for _ in range(2000):
        lines = [*chance.choices(parts, k=4), chance.choice(keys)]
        chance.shuffle(lines)
        assert "canary" not in masked("\n".join(lines)).text, lines


def test_a_template_keeps_its_examples_and_loses_real_keys():
    examples = "API_KEY=your-key-here\nDB=postgres://user:password@db/x\n# TOKEN=change-me\n"
    assert masked(examples, CredentialKind.TEMPLATE) is None
    assert masked(f"{examples}REAL_KEY={RANDOM}\n", CredentialKind.TEMPLATE).text == f"{examples}REAL_KEY=PH1\n"


def test_settings_lose_only_their_logins():
    kept = '[core]\n\tbare = false\n[branch "secret-token"]\n\tmerge = refs/heads/secret-token\n'
    kept += "[remote]\n\turl = ssh://git@a.test/r\n//a.test/:_authToken=${NPM_TOKEN}\n"
    assert masked(kept, CredentialKind.SETTINGS) is None
    logins = f'[url "https://{RANDOM}@a.test/"]\n\turl = https://ann:pw@a.test/r\n'
    logins += (
        "\textraheader = AUTHORIZATION: basic abc\n\thelper = !echo password=abc\n//a.test/:_authToken=abc\n_auth=abc\n"
    )
    assert (
        masked(kept + logins, CredentialKind.SETTINGS).text
        == kept + '[url "https://a.test/"]\n\turl = https://a.test/r\n'
    )


def test_a_very_large_file_is_hidden_whole_unless_it_is_data():
    data = "1 2 3\n" * 20_000
    assert (masked(data), masked(f"{data}API_KEY=abc\n").text) == (None, NOTICE)


def test_only_a_private_key_is_hidden_among_certificates():
    assert masked(PEM, CredentialKind.PRIVATE_KEY).text == NOTICE
    assert masked(PEM.replace("PRIVATE KEY", "CERTIFICATE"), CredentialKind.PRIVATE_KEY) is None


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (
            CredentialKind.DOTENV,
            ".env .ENV .env.local .env_prod prod.env a.env.prod .envrc .Renviron .streamlit/secrets.toml",
        ),
        (
            CredentialKind.DOTENV,
            ".env~ .env.bak #.env# .~.env .env-checkpoint prod-checkpoint.env prod-Copy1.env .env.txt",
        ),
        (CredentialKind.DOTENV, "env env.disabled env.bak .secrets secrets.toml .secrets.toml .secrets.local.toml"),
        (None, "env.yml env_data.parquet secrets.py secretary.toml .secrets.baseline"),
        (CredentialKind.TEMPLATE, ".env.example .env.sample example.env"),
        (
            CredentialKind.WHOLE,
            ".netrc _netrc .netrc.bak .pypirc .git-credentials .aws/credentials .env.swp .prod.env.swp",
        ),
        (CredentialKind.SETTINGS, ".npmrc .git/config .git/modules/a/config"),
        (CredentialKind.PRIVATE_KEY, "id_rsa a.pem a-checkpoint.pem deploy_key .ssh/work service-account.json"),
        (None, "env.py conda.env.yml .environment environment.yml config a/config credentials id_1.jpg .a.py.swp"),
    ],
)
def test_files_are_known_by_their_names(kind, names):
    assert {name: kind_of(f"/w/{name}") for name in names.split()} == dict.fromkeys(names.split(), kind)


def test_unprotect_shows_a_file_but_not_for_the_sake_of_a_hook_around_it():
    shown = [("a/.env", ".env"), ("a/.env", "a"), (".git/config", ".git/config"), (".envrc", ".envrc")]
    shown += [("a/.envrc", "a/.envrc")]
    hidden = [(".env.local", ".env"), (".git/config", ".git"), ("a/.git/config", "a/.git")]
    assert [is_shown_whole(path, [entry]) for path, entry in (*shown, *hidden)] == [True] * 5 + [False] * 3


def test_the_manual_lists_each_well_known_key_with_its_hosts():
    page = (Path(__file__).parents[2] / "docs/reference/credentials.md").read_text()
    table = page.partition("## Well-known keys")[2].partition("\n## ")[0]
    rows = [
        [re.findall("`(.+?)`", cell) for cell in line.split("|")[1:3]] for line in table.splitlines() if "| `" in line
    ]
    listed = {name: [f"{host}:443" for host in hosts] for names, hosts in rows for name in names}
    assert listed == {name: list(map(str, known_scope(name).hosts)) for name in KNOWN_SCOPES}
    assert known_scope("DB_PASSWORD") is None

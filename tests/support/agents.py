"""Runs real coding agents with the settings in docs/clients.md, in a clean home."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

from tests.support.server import API_KEY

ROOT = Path(__file__).parents[2]
BIN = ROOT / ".tools/agents/node_modules/.bin"
MODEL, TASK = "tiny", "Read notes.txt and tell me what it says."
SECOND_TASK = "Thank you. Please say it once more."
# How much faster the agents' clocks run in a long wait.
SPEED = 20


def documented(agent, url, language=r"\w+"):
    section = (ROOT / "docs/clients.md").read_text().split(f"\n## {agent}\n")[1].split("\n## ")[0]
    block = "".join(re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)[:1])
    block = re.sub(r"\bKEY\b", API_KEY, block.replace("http://HOST:30000", url))
    return re.sub(r"\bMODEL\b", MODEL, block)


def exported(agent, url):
    words = shlex.split(documented(agent, url, "sh"), comments=True)
    return dict(word.split("=", 1) for word in words if "=" in word)


def save(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def claude_code(home, url):
    quiet = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER")
    return ["claude", "--print", TASK], exported("Claude Code", url) | dict.fromkeys(quiet, "1")


def codex(home, url):
    settings = f"check_for_update_on_startup = false\n{documented('Codex', url)}"
    # It is linked statically, so its clock cannot be changed. Its default is cut in proportion.
    settings += f"stream_idle_timeout_ms = {300_000 // SPEED}\n[analytics]\nenabled = false\n"
    settings += "[feedback]\nenabled = false\n[features]\nplugins = false\napps = false\n"
    save(home / ".codex/config.toml", settings)
    # Its sandbox needs user namespaces, and the script only reads a file.
    flags = "--skip-git-repo-check", "--sandbox", "danger-full-access"
    return ["codex", "exec", *flags, TASK], {"CODA_API_KEY": API_KEY}


def opencode(home, url):
    settings = json.loads(documented("opencode", url)) | {"autoupdate": False, "share": "disabled"}
    save(home / ".config/opencode/opencode.json", json.dumps(settings))
    quiet = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    env = {f"OPENCODE_DISABLE_{name}": "1" for name in quiet} | {"npm_config_offline": "true"}
    return ["opencode", "run", "--title", "test", TASK], env


def qwen_code(home, url):
    settings = json.loads(documented("Qwen Code", url))
    settings |= {
        "general": {"enableAutoUpdate": False},
        "privacy": {"usageStatisticsEnabled": False},
        "telemetry": {"enabled": False},
        "memory": {"enableManagedAutoMemory": False},
    }
    save(home / ".qwen/settings.json", json.dumps(settings))
    return ["qwen", TASK], exported("Qwen Code", url)


def again(command):
    """The person's second prompt, in the same session. Codex's sandbox changes too."""
    if command[0] == "codex":
        resumed = "resume", "--last", "--skip-git-repo-check", "-c", 'sandbox_mode="read-only"'
        return ["codex", "exec", *resumed, SECOND_TASK]
    return [*command[:-1], "--continue", SECOND_TASK]


def run(agent, home, project, url, goes_on=False, is_fast=False, **settings):
    """Returns what it printed."""
    command, env = agent(home, url)
    command, env = again(command) if goes_on else command, env | settings
    env |= {"HOME": str(home), "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["faketime", "-m", "-f", f"+0 x{SPEED}", *command] if is_fast else command,
        cwd=project,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout

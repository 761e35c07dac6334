"""The `args` of a user's profile, beside the flags that the shipped one adds."""

import json

from support import execbroker, script

PROFILE = """
program = "{}"
args = ["--settings", '{{"permissions": {{"deny": ["WebFetch"]}}}}', "--verbose"]
"""


def test_settings_in_a_profiles_args_reach_the_agent(home, outside, workspace):
    program = script(outside / "claude", 'echo "$1 $2 $#"; echo "$(<"$3")"', "#!/bin/bash")
    script(home / ".config/execbroker/agents/claude.toml", PROFILE.format(program), None)
    script(home / ".config/execbroker/rules/own.rules", "", None)
    words, text = execbroker("agent", "claude", cwd=workspace, text=True).stdout.splitlines()
    assert words == "--verbose --settings 3"
    settings = json.loads(text)
    assert "WebFetch" in settings["permissions"]["deny"] and not settings["sandbox"]["enabled"]

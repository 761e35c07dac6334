"""`execbroker mcp`, from the mcp suite's environment, under a client of the SDK's version 1."""

import anyio
import pytest
from mcp import ClientSession, StdioServerParameters, stdio_client, types

from support import ROOT, execbroker, records, require


@pytest.fixture(scope="module")
def python():
    """The server needs version 2 of the SDK."""
    path = ROOT / "build/interop/mcp/bin/python"
    require(path.exists(), "run `make interop-mcp-v1`")
    return path


@pytest.mark.anyio
@pytest.mark.parametrize("answer", ["yes", "no", "none"])
async def test_only_a_yes_in_time_runs_the_command(
    answer, python, scratch, home, workspace, outside, logs
):
    marker, rules, asked = outside / "marker", scratch / "rules.star", []
    rules.write_text('rule("touch", action="escalate", ask=True)')

    async def elicit(_context, params):
        asked.append(params.message)
        # This client reads nothing while its callback runs, so "none" is a yes that comes late.
        while answer == "none" and all(r.get("approval") != "timeout" for r in records(logs)):
            await anyio.sleep(0.05)
        return types.ElicitResult(action="decline" if answer == "no" else "accept")

    options = [f"--rules={rules}", f"--workspace={workspace}", f"--audit={logs}"]
    options.append(f"--approval-timeout={1 if answer == 'none' else 60}")
    server = StdioServerParameters(
        command=str(python), args=["-m", "execbroker", "mcp", *options], env={"HOME": str(home)}
    )
    async with (
        stdio_client(server) as streams,
        ClientSession(*streams, elicitation_callback=elicit) as client,
    ):
        await client.initialize()
        result = await client.call_tool("shell", {"command": f"touch {marker}"})
    assert len(asked) == 1 and str(marker) in asked[0]
    assert (marker.exists(), result.isError) == (answer == "yes", answer != "yes")
    said = {"yes": "Exit code: 0", "no": "said no", "none": "nobody answered"}
    assert said[answer] in result.content[0].text


def test_with_the_old_sdk_the_server_says_what_to_install():
    done = execbroker("mcp")
    assert (done.returncode, done.stdout) == (125, b"")
    assert b"pip install 'PATH_TO_CLONE[mcp]'" in done.stderr

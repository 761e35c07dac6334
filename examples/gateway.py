"""A chat gateway: each chat gets a shell, a folder and approvals that no other chat can reach.

Run `python examples/gateway.py FOLDER` and type lines such as `alice echo hello`. The first word
stands for the chat that a messaging service would name. The rest is a script, or one of
`/put PATH TEXT`, `/get PATH`, `/stop`, `/yes` and `/no`.
"""

import asyncio
import hashlib
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import execbroker as eb

RULES = """
rule("shred", action="deny", reason="Files here are not shredded.")
rule("rm", action="run", ask=True, reason="This deletes files.")
"""


def send(chat: str, text: str) -> None:
    """Text from a sandbox may hold control characters, so it is quoted."""
    print(f"{chat}: {text!r}", flush=True)


class Gateway:
    def __init__(self, folder: Path, stack: AsyncExitStack) -> None:
        self.folder, self.stack = folder, stack
        self.server = eb.EscalateServer(
            eb.Policy.parse(RULES), approver=self.ask, surface="gateway", sandbox="bwrap"
        )
        self.sessions: dict[str, eb.EscalationSession] = {}
        self.questions: dict[str, list[asyncio.Future[eb.Choice]]] = {}

    async def session(self, chat: str) -> eb.EscalationSession:
        if chat not in self.sessions:
            # A chat's name is a stranger's text, so it does not become a path.
            workspace = self.folder / hashlib.sha256(chat.encode()).hexdigest()[:32]
            workspace.mkdir(parents=True, exist_ok=True)
            session = self.server.start_session(
                workspace=workspace,
                isolate=True,
                labels={"chat": chat},
                on_event=self.log,
                keep_shell=True,
            )
            self.sessions[chat] = await self.stack.enter_async_context(session)
        return self.sessions[chat]

    async def log(self, event: eb.Event) -> None:
        if isinstance(event, eb.ExecEvent):
            print(event.session, event.labels["chat"], event.action, event.argv, file=sys.stderr)

    async def ask(self, question: eb.Question) -> eb.Choice:
        chat = question.labels["chat"]
        answer: asyncio.Future[eb.Choice] = asyncio.get_running_loop().create_future()
        self.questions.setdefault(chat, []).append(answer)
        send(chat, f"{question}\nAnswer /yes or /no.")
        try:
            return await answer
        finally:
            self.questions[chat].remove(answer)

    async def handle(self, chat: str, session: eb.EscalationSession, message: str) -> None:
        async def show(_stream: eb.Stream, data: bytes) -> None:
            send(chat, data.decode(errors="replace"))

        try:
            match message.split(" ", 2):
                case ["/yes" | "/no" as word]:
                    if waiting := [q for q in self.questions.get(chat, ()) if not q.done()]:
                        waiting[0].set_result("once" if word == "/yes" else "deny")
                case ["/stop"]:
                    session.kill_commands()
                case ["/put", path, text]:
                    await session.write_file(path, text.encode())
                    send(chat, "[saved]")
                case ["/get", path]:
                    await show("stdout", await session.read_file(path, max_bytes=4000))
                case _:
                    result = await session.exec(message, timeout=300, on_output=show)
                    for denial in result.denials:
                        send(chat, f"[refused: {denial.kind} {denial.target}: {denial.reason}]")
                    send(chat, f"[exit {result.exit_code}]")
        except (OSError, eb.BrokerError) as error:
            send(chat, f"[failed: {error}]")


async def main(folder: Path) -> None:
    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        gateway = Gateway(folder, stack)
        while line := await asyncio.to_thread(sys.stdin.readline):
            chat, _, message = line.strip().partition(" ")
            if message:
                tasks.create_task(gateway.handle(chat, await gateway.session(chat), message))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(Path(sys.argv[1])))

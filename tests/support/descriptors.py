"""The command line under a low soft limit on descriptors."""

import resource

from support import execbroker, require


def limited(soft, hard):
    require(resource.getrlimit(resource.RLIMIT_NOFILE)[1] >= hard, f"needs {hard} descriptors")
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def escalate_at_once(count, soft, workspace, outside, gate):
    (rules := outside / "rules").write_text('rule("tee", action="escalate")')
    # Each tee lasts until its pipe closes, which is when all have started or one was refused.
    wait = f"marks=({outside}/mark-*); [ ${{#marks[@]}} = {count} ] || [ -s errors ]"
    crowd = f"for i in {{1..{count}}}; do tee {outside}/mark-$i <&3 2>>errors & done; wait"
    job = f"until {wait}; do sleep 0.1; done | {{ {crowd}; }} 3<&0"
    options = ["--gate", gate, "--rules", rules]
    done = execbroker("run", *options, "-c", job, cwd=workspace, preexec_fn=limited(soft, 4096))
    assert (done.returncode, (workspace / "errors").read_text()) == (0, ""), done.stderr
    assert len(list(outside.glob("mark-*"))) == count

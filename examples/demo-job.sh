# shellcheck shell=bash
# What the agent's shell does in `make demo`. All of it starts inside the sandbox.

# Show a command, run it, and end the job unless it went as expected.
step() {
    local title=$1 expected=$2 command=$3 outcome=succeeds
    printf '\n%s\n$ %s\n' "$title" "$command"
    eval "$command" 2>&1 || outcome=fails
    [ $outcome = "$expected" ] || { echo "Unexpected: this command $outcome." >&2 && exit 1; }
}

step "1. Run: ordinary work happens inside the sandbox." \
    succeeds "make hello && ./hello"

step "2. The sandbox stops a write outside the workspace." \
    fails "cp hello ../releases/sneaked"

step "3. Escalate: a rule runs this program outside, where it can make that write." \
    succeeds "publish"

step "4. Deny: a rule stops this one, and says why." \
    fails "git reset --hard"

step "5. Rules hold at any depth. Here a makefile's recipe tries the same." \
    fails "make pristine"

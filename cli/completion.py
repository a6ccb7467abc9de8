"""`ebt-node completion`, and the answers to the script that it prints. click does the work."""

import os

import click
from click import shell_completion
from click.shell_completion import CompletionItem, split_arg_string

from ebt_node.cli.command import COMPLETION_VARIABLE, common_options
from ebt_node.cli.parameters import Choice

PROGRAM = "ebt-node"


@click.command()
@click.argument("shell", metavar="SHELL", type=Choice(["bash", "zsh", "fish"]))
@common_options
def completion(shell: str) -> None:
    """Print the script that makes Tab complete commands, flags, feeds and logs.

    \b
    bash, in ~/.bashrc:
      eval "$(ebt-node completion bash)"
    zsh, in ~/.zshrc, after compinit:
      eval "$(ebt-node completion zsh)"
    fish, once:
      ebt-node completion fish > ~/.config/fish/completions/ebt-node.fish
    """
    answer(click.get_current_context().find_root().command, f"{shell}_source")


def answer(root: click.Command, instruction: str) -> int:
    return shell_completion.shell_complete(root, {}, PROGRAM, COMPLETION_VARIABLE, instruction)


@shell_completion.add_completion_class
class _Bash(shell_completion.BashComplete):
    """click's script takes bash's own words, which end at each `@`, `=` and `:` of an id.

    This one passes the line up to the cursor, and the end of it that bash will replace.
    """

    source_template = """\
%(complete_func)s() {
    local type value
    COMPREPLY=()
    while IFS=, read -r type value; do
        case $type in
            dir) compopt -o dirnames ;;
            file) compopt -o default ;;
            plain) COMPREPLY+=("$value") ;;
        esac
    done < <(env TYPED="${COMP_LINE:0:COMP_POINT}" REPLACED="$2" \\
        %(complete_var)s=bash_complete "${1/#\\~/$HOME}")
}
complete -o nosort -F %(complete_func)s %(prog_name)s
"""

    def get_completion_args(self) -> tuple[list[str], str]:
        # The extra letter makes a word of an empty one.
        _, *words, last = split_arg_string(os.environ["TYPED"] + "x")
        return words, last[:-1]

    def format_completion(self, item: CompletionItem) -> str:
        _, word = self.get_completion_args()
        rest = item.value.removeprefix(word.removeprefix(_flag_in(word)))
        is_in_quotes = split_arg_string(os.environ["TYPED"] + " x")[-1] != "x"
        # bash inserts it as it is. Nothing that is offered has another special character.
        escaped = rest if is_in_quotes else rest.replace(" ", "\\ ")
        return f"{item.type},{os.environ['REPLACED']}{escaped}"


class _KeepsTheFlag(shell_completion.ShellComplete):
    """These shells replace all of `--flag=value`, and click offers only the value."""

    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        items = super().get_completions(args, incomplete)
        for item in items:
            item.value = _flag_in(incomplete) + item.value
        return items


@shell_completion.add_completion_class
class _Zsh(_KeepsTheFlag, shell_completion.ZshComplete):
    pass


@shell_completion.add_completion_class
class _Fish(_KeepsTheFlag, shell_completion.FishComplete):
    pass


def _flag_in(word: str) -> str:
    """The `--flag=` of `--flag=value`."""
    flag, equals, _ = word.partition("=")
    return flag + equals if equals and flag.startswith("-") else ""

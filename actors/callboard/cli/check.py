"""`callboard check`."""

import asyncio
import contextlib
import dataclasses
import sys
from itertools import groupby
from typing import Annotated

import typer

from .common import AppFile, AsJson, app, load_app, one_line, say, say_json


@app.command()
def check(
    app_file: AppFile,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on a warning too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Review the agents' tool contracts, and show what each costs in tokens. It exits with 1 on an error."""
    from ..evals import check_contracts

    with contextlib.redirect_stdout(sys.stderr):
        contracts = asyncio.run(check_contracts(*load_app(app_file)))
    levels = [finding.level for contract in contracts for finding in contract.findings]
    if as_json:
        say_json([dataclasses.asdict(contract) for contract in contracts])
    else:
        for agent, group in groupby(contracts, lambda contract: contract.agent):
            tools = list(group)
            say(one_line(f"{agent}: about {sum(tool.tokens for tool in tools)} tokens in every request"), bold=True)
            for tool in tools:
                say(f"{tool.tokens:>7}  {one_line(tool.tool)}")
                for finding in tool.findings:
                    colour = "red" if finding.level == "error" else "yellow"
                    say(f"{'':11}{finding.level} {finding.code}: {one_line(finding.message)}", fg=colour)
        say(f"Tools: {len(contracts)}. Errors: {levels.count('error')}. Warnings: {levels.count('warning')}.")
    if "error" in levels or (strict and levels):
        raise typer.Exit(1)

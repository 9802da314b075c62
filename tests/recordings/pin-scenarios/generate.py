#!/usr/bin/env python3
"""Record random scenarios on the running kernel, as JSON lines on standard output.

Each step is chosen with the outcomes so far in hand, so that DMA only goes to pins that exist.
"""

import argparse
import json
import os
import random
import subprocess
from typing import Any

import replay

PAGE = 4096
HUGE_PAGE = 512 * PAGE
KERNEL = ".".join(os.uname().release.split(".")[:2])
Step = dict[str, Any]

WEIGHTS = {
    "map": 10, "unmap": 3, "protect": 5, "advise": 10, "remap": 8, "write": 16, "read": 16,
    "fork": 4, "exit": 2, "pin": 10, "unpin": 3, "dma_write": 7, "dma_read": 7,
    "file_write": 3, "file_read": 2, "file_resize": 2, "limit": 1,
}  # fmt: skip


class Recorder:
    """One scenario, played on the runner as it is made up."""

    def __init__(self, runner: "subprocess.Popen[str]", seed: int, options: argparse.Namespace) -> None:
        self.runner, self.options, self.random = runner, options, random.Random(seed)
        self.verbs = options.backend == "verbs"
        self.steps: list[Step] = []
        self.processes = [0]
        self.pins: dict[int, Step] = {}
        self.file_len = 16 * PAGE
        # Names the mapping that each page is known to be in. Whether Linux joins two neighbours
        # depends on their history, so a remap over pages of different names is left out.
        self.mappings: dict[int, dict[int, int]] = {0: {}}
        self.ask("start 0 0 0 0 0 0\n")

    def ask(self, line: str) -> Any:
        assert self.runner.stdin and self.runner.stdout
        self.runner.stdin.write(line)
        self.runner.stdin.flush()
        answer = self.runner.stdout.readline().strip()
        assert answer, f"the runner died at {line}"
        return json.loads(answer) if answer.startswith("[") else answer

    def play(self, step: Step) -> None:
        step["expect"] = self.ask(replay.encode([{"steps": [step]}]).splitlines(keepends=True)[1])
        self.steps.append(step)
        self.note(step, step["expect"] == "ok")

    def note(self, step: Step, ok: bool) -> None:
        op, proc = step["op"], step.get("proc", -1)
        if op == "fork":
            self.processes.append(step["child"])
            self.mappings[step["child"]] = dict(self.mappings[proc])
        elif op == "exit":
            self.processes.remove(proc)
        elif op == "pin" and ok:
            self.pins[step["pin"]] = step
        elif op == "unpin":
            del self.pins[step["pin"]]
        elif op == "file_resize":
            self.file_len = step["len"]
        elif op == "file_write":
            self.file_len = max(self.file_len, step["offset"] + step["len"])
        elif op == "map" and ok:
            self.rename(proc, step["addr"], step["len"], whole=True)
        elif op in ("unmap", "protect") or op == "advise" and step["advice"] not in ("dontneed", "remove"):
            self.rename(proc, step["addr"], step["len"], whole=False)
        elif op == "remap":
            self.rename(proc, step["addr"], step["len"], whole=False)
            self.rename(proc, step["to"], step["new_len"], whole=ok and step["new_len"] > step["len"])

    def rename(self, proc: int, addr: int, length: int, whole: bool) -> None:
        """Sets a range apart from its neighbours: as one mapping, or keeping its own divisions."""
        names = self.mappings[proc]
        for page in range(addr // PAGE, -(-(addr + length) // PAGE)):
            old = 0 if whole else names.get(page, -page)
            names[page] = hash((len(self.steps), addr, old))

    def rarely(self, odds: int = 25) -> bool:
        return self.random.randrange(odds) == 0

    def pages(self) -> int:
        return PAGE * self.random.choice([1, 1, 2, 2, 3, 4, 6, self.random.randint(1, self.options.pages // 2)])

    def huge_range(self) -> tuple[int, int] | None:
        """With `--huge`, as often as not one whole huge page."""
        if not (self.options.huge and self.rarely(2)):
            return None
        return self.random.randrange(self.options.pages * PAGE // HUGE_PAGE) * HUGE_PAGE, HUGE_PAGE

    def aligned(self) -> Step:
        """A range for a mapping call, now and then a malformed one."""
        addr, length = self.huge_range() or (self.random.randrange(self.options.pages) * PAGE, self.pages())
        length = 0 if self.rarely(40) else length - self.random.randrange(PAGE) * self.rarely(10)
        return {"addr": addr + self.rarely(50), "len": length}

    def ragged(self, size: int) -> tuple[int, int]:
        """A start and a length within `size` bytes."""
        start, length = self.random.randrange(size), self.pages()
        if self.rarely(3):
            length = self.random.randint(1, length)
        else:
            start -= start % PAGE
        return start, min(length, size - start)

    def remap(self, proc: int) -> Step | None:
        step = self.aligned()
        step["to"] = step["addr"] if self.rarely(3) else self.aligned()["addr"]
        step["new_len"] = step["len"] if self.rarely(2) else self.aligned()["len"]
        if self.rarely(5):
            step["keep_old"] = True
        if KERNEL != "6.12" and not self.kernels_agree(proc, step):
            return None
        span = range(step["addr"] // PAGE, -(-(step["addr"] + step["len"]) // PAGE))
        shrinks = step["to"] == step["addr"] and step["new_len"] <= step["len"]
        names = {self.mappings[proc].get(page, -page) for page in span}
        return step if shrinks or len(names) <= 1 or self.options.any_remap else None

    def kernels_agree(self, proc: int, remap: Step) -> bool:
        """Later kernels check a remap's arguments in another order than 6.12."""
        madv_normal = f"advise {proc} {remap['addr']} 1 0 0 0\n"
        resizes_and_keeps = remap.get("keep_old") and remap["len"] != remap["new_len"]
        return remap["len"] > 0 and not resizes_and_keeps and self.ask(madv_normal) != "ENOMEM"

    def arguments(self, op: str, proc: int) -> Step | None:
        choice, byte = self.random.choice, self.random.randrange(240)
        prot = choice(["rw"] * 6 + ["r", "r", "none"])
        addr, length = self.huge_range() or self.ragged(self.options.pages * PAGE)
        if self.options.huge and op in ("map", "unmap", "protect", "remap") and not self.rarely(4):
            # They would soon leave no huge page whole.
            return None
        if op == "map":
            kind = choice(["private", "private", "shared", "file_private", "file_shared"])
            offset = {"offset": self.random.randrange(18) * PAGE + self.rarely(50)} if "file" in kind else {}
            return {**self.aligned(), "kind": kind, "prot": prot, **offset}
        if op == "unmap":
            return self.aligned()
        if op == "protect":
            return {**self.aligned(), "prot": prot}
        if op == "advise":
            return {**self.aligned(), "advice": choice([*replay.ADVICE, "dontneed", "remove", "dofork"])}
        if op == "remap":
            return self.remap(proc)
        if op in ("read", "write"):
            return {"addr": addr, "len": length} | ({"byte": byte} if op == "write" else {})
        if op == "fork" and len(self.processes) < 6:
            return {"child": min(set(range(6)) - set(self.processes))}
        if op == "exit" and len(self.processes) > 1:
            return {}
        if op == "pin" and len(self.pins) < 8:
            access = "r" if self.verbs and self.rarely(3) else "rw"
            return {"pin": min(set(range(8)) - set(self.pins)), "addr": addr, "len": length, "access": access}
        if op == "limit" and self.verbs and self.rarely(2):
            return {"bytes": choice([0, 100] + [self.random.randrange(40 * PAGE)] * 10)}
        return None

    def device_or_file(self, op: str) -> Step | None:
        byte = {"byte": self.random.randrange(240)} if op.endswith("write") else {}
        if op == "file_resize":
            return {"len": self.random.randrange(24) * PAGE + self.random.randrange(PAGE) * self.rarely(3)}
        if op.startswith("file"):
            size = 20 * PAGE if byte else self.file_len
            return dict(zip(("offset", "len"), self.ragged(size))) | byte if size else None
        usable = [pin for pin in self.pins.values() if not byte or pin["access"] == "rw"]
        if not usable:
            return None
        pin = self.random.choice(usable)
        span = {} if op == "unpin" else dict(zip(("offset", "len"), self.ragged(pin["len"])))
        return {"pin": pin["pin"], **span, **byte}

    def record(self) -> list[Step]:
        everything = {"addr": 0, "len": self.options.pages * PAGE}
        self.play({"op": "map", "proc": 0, **everything, "kind": "private", "prot": "rw"})
        if self.options.huge:
            self.play({"op": "advise", "proc": 0, **everything, "advice": "hugepage"})
            self.play({"op": "write", "proc": 0, "addr": 0, "len": everything["len"] // 2, "byte": 1})
        while len(self.steps) < self.options.steps:
            [op] = self.random.choices(list(WEIGHTS), list(WEIGHTS.values()))
            proc = self.random.choice(self.processes)
            if op.startswith(("file", "dma", "unpin")):
                if step := self.device_or_file(op):
                    self.play({"op": op, **step})
            elif (step := self.arguments(op, proc)) is not None:
                self.play({"op": op, "proc": proc, **step})
        return self.steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["io_uring", "verbs"])
    parser.add_argument("--runner", default="./runner")
    parser.add_argument("--seed", type=int, default=0, help="of the first scenario")
    parser.add_argument("--count", type=int, default=10, help="scenarios")
    parser.add_argument("--steps", type=int, default=300, help="in each")
    parser.add_argument("--pages", type=int, default=24, help="that the steps work on")
    parser.add_argument("--any-remap", action="store_true", help="also across several mappings")
    parser.add_argument("--huge", action="store_true", help="on transparent huge pages")
    options = parser.parse_args()
    if options.huge and options.pages * PAGE < HUGE_PAGE:
        parser.error("--huge needs --pages 512 or more")
    tag = f"{options.backend}@{KERNEL}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([options.runner, options.backend], text=True, **pipes) as runner:
        for seed in range(options.seed, options.seed + options.count):
            name, about = f"random-{options.backend}-{seed}", f"Seed {seed}, on {options.pages} pages."
            steps = Recorder(runner, seed, options).record()
            scenario = {"name": name, "about": about, "observed_on": [tag], "steps": steps}
            print(json.dumps(scenario, separators=(",", ":")))


if __name__ == "__main__":
    main()

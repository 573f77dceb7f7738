"""Any mix of commands, kills and readers ends as the surviving steps would have, taken straight."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import tiny
from parsp_mm import Learner, ParspError, Task
from parsp_mm.store.audit import audit_run
from parsp_mm.store.folder import RunFolder

SETTINGS = ["training.batch_size=4", "method.lr=2e-3", "method.memory_rows=4", "max_tokens=96"]


class Killed(BaseException):
    pass


def test_any_history_ends_with_the_weights_of_that_history_run_straight(parsp, model_folder, tmp_path, monkeypatch):
    for module in ("studies.stream", "studies.apart", "report.pages"):
        monkeypatch.setattr(f"parsp_mm.{module}.write_run_report", lambda _: None)
    for name in tiny.WORDS:
        tiny.write_rows(tmp_path / f"{name}.jsonl", tiny.examples(name, 8))
    files = st.sampled_from([tmp_path / f"{name}.jsonl" for name in tiny.WORDS])
    kills = st.sampled_from([None, None, "before", "after"])
    Learner.from_pretrained(model_folder, training={"epochs": 1, "undo_depth": 1}).save(empty := tmp_path / "empty")

    def take(folder, command, *options):
        merged = folder.with_name("merged")
        outcome = parsp(command, folder, *options, *(["--out", merged] if command == "merge" else []))
        assert outcome.status == 0, outcome.err
        if command == "merge":
            shutil.rmtree(folder)
            merged.rename(folder)

    class Life(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.place, self.steps, self.count = TemporaryDirectory(), [], 0
            self.run = shutil.copytree(empty, Path(self.place.name, "run"))

        def change(self, write, kill):
            """Whether it was committed. One reader opens the run first, and another while the writer is at work."""
            early, put_in_place = Learner.load(self.run), Path.replace
            known = tiny.weights(early.model)

            def watched(file, path):
                if kill == "before" and path.name == "run.json":
                    raise Killed
                put_in_place(file, path)
                if path.parent.name != "work" and path.name != "results.json":
                    assert RunFolder.open(self.run, hold=True).damaged(predictions=True) == []
                if kill == "after" and path.name == "run.json":
                    raise Killed

            with monkeypatch.context() as patch:
                patch.setattr(Path, "replace", watched)
                with pytest.raises(Killed) if kill else monkeypatch.context():
                    write()
            self.count += 1
            early.save(aside := Path(self.place.name, f"aside-{self.count}"))
            assert tiny.same_weights(tiny.weights(Learner.load(aside).model), known)
            if kill != "before":
                with pytest.raises(ParspError, match="already holds a run"):
                    early.save(self.run)
            return kill != "before"

        def names(self, command=None):
            return [name for name, step in self.steps if command in (None, step[0])]

        def since_merge(self, command=None):
            later = self.names()[self.names().index(merges[-1]) + 1 :] if (merges := self.names("merge")) else None
            return [name for name in self.names(command) if later is None or name in later]

        def forgettable(self):
            """Later steps keep the settings that they had, and `--more` takes its name from earlier ones."""
            has_more = any("--more" in step for _, step in self.steps)
            return [name for name, step in self.steps if "--set" not in step and not (has_more and step[0] == "learn")]

        @precondition(lambda self: self.steps and len(self.names("merge")) < 2)
        @rule(file=files)
        def merge(self, file):
            # Its name sorts last, so the merge goes on with this run's settings.
            other = shutil.copytree(empty, Path(self.place.name, name := f"z{self.count}"))
            take(other, "learn", "--name", name, "--train", file, "--test", file)
            take(self.run, "merge", other)
            self.steps, self.count = [*self.steps, (name, ["merge", other])], self.count + 1

        @precondition(lambda self: self.forgettable())
        @rule(data=st.data(), kill=kills)
        def forget(self, data, kill):
            name = data.draw(st.sampled_from(self.forgettable()))
            if self.change(lambda: take(self.run, "forget", name), kill):
                del self.steps[self.names().index(name)]
                RunFolder.open(self.run)
                assert not any(f'"{name}"' in file.read_text() for file in self.run.rglob("*.json*"))

        @rule(
            file=files, flags=st.sampled_from([[], ["--corrects"]]), keys=st.sets(st.sampled_from(SETTINGS)), kill=kills
        )
        def learn(self, file, flags, keys, kill):
            options = [word for key in sorted(keys) for word in ("--set", key)]
            step = ["learn", "--name", name := f"t{self.count}", "--train", file, "--test", file, *flags, *options]
            self.steps += [(name, step)] * self.change(lambda: take(self.run, *step), kill)

        @precondition(lambda self: self.names("learn"))
        @rule(file=files, kill=kills)
        def more(self, file, kill):
            step = ["learn", "--name", self.names("learn")[0], "--more", "--train", file]
            if self.change(lambda: take(self.run, *step), kill):
                self.steps.append((RunFolder.open(self.run).record.tasks[-1].name, step))

        @rule(file=files, kill=kills)
        def protect(self, file, kill):
            step = ["protect", "--name", name := f"a{self.count}", "--train", file]
            self.steps += [(name, step)] * self.change(lambda: take(self.run, *step), kill)

        @precondition(lambda self: self.since_merge())
        @rule(kill=kills)
        def undo(self, kill):
            if self.change(lambda: take(self.run, "undo"), kill):
                self.steps.pop()

        @precondition(lambda self: len(self.since_merge("learn")) > 1)
        @rule(kill=kills)
        def undo_far(self, kill):
            first, second = self.since_merge("learn")[:2]
            if self.change(lambda: take(self.run, "undo", "--to", first), kill):
                del self.steps[self.names().index(second) :]

        @precondition(lambda self: self.since_merge())
        @rule(file=files, kill=kills)
        def save_another_last_step_over_the_folder(self, file, kill):
            (learner := Learner.load(self.run)).undo()
            learner.learn(Task(name := f"t{self.count}", file))
            if self.change(lambda: learner.save(self.run), kill):
                self.steps[-1] = name, ["learn", "--name", name, "--train", file]

        @invariant()
        def holds_just_its_own_files(self):
            run = RunFolder.open(self.run)
            names, own = [step.name for step in run.record.steps if not step.is_default], self.since_merge()
            assert sorted(names) == sorted(self.names()) and names[len(names) - len(own) :] == own
            found = {file.relative_to(self.run).as_posix() for file in self.run.rglob("*") if file.is_file()}
            beside = {name for name in found if name.startswith("work/")} | {"run.json", "results.json", "parsp.lock"}
            assert found - beside == run.record.files.keys() and run.damaged(predictions=True) == []

        def teardown(self):
            straight = shutil.copytree(empty, Path(self.place.name, "straight"))
            last = ["learn", "--name", "last", "--train", tmp_path / "colours.jsonl"]
            for _, step in self.steps:
                take(straight, *step)
            for folder in (straight, self.run):
                take(folder, *last)
            lived, direct = (RunFolder.open(folder) for folder in (self.run, straight))
            assert lived.record.tasks[-1].fingerprint == direct.record.tasks[-1].fingerprint
            assert lived.record.files[lived.record.memory] == direct.record.files[direct.record.memory]
            assert lived.results == direct.results and audit_run(self.run).failures == []

    run_state_machine_as_test(Life, settings=settings(max_examples=4, stateful_step_count=7, phases=[Phase.generate]))

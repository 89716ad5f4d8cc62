"""Random sequences of what scripts do to a training loop, against a count kept outside lsops."""

import copy
import io
import warnings

import pytest
import torch
from counting import MODES, Counting, ahead
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine


class Interrupt(KeyboardInterrupt):
    pass


class SoundLoop(RuleBasedStateMachine):
    """Only sound moves: nothing may be refused, and no doubt may arise."""

    mode = "one_pass"

    @initialize(
        copies=st.booleans(),
        poisson=st.booleans(),
        batch=st.sampled_from([2, 4]),
        seed=st.integers(0, 9),
    )
    def start(self, **options):
        poisson = options.pop("poisson")
        self.options = {"size": 12, "poisson_sampling": poisson, **options}
        self.run = Counting(self.mode, **self.options)
        self.batches, self.held, self.files = iter(self.run.loader), [], []
        self.earlier = 0  # releases before the last resume

    @rule()
    def draw(self):
        for _ in range(2):
            if (x := next(self.batches, None)) is not None:
                self.held.append(x)
                return
            self.batches = iter(self.run.loader)

    def take(self):
        if not self.held:
            self.draw()
        return self.held.pop(0)

    @rule()
    def step(self):
        self.run.step(self.take())

    @rule(size=st.integers(1, 3))
    def split(self, size):
        self.run.step_in_parts(self.take().split(size))

    @rule(size=st.integers(1, 3))
    def accumulate_parts(self, size):
        self.run.optimizer.zero_grad()
        for part in self.take().split(size):
            self.run.backward(part)
        self.run.optimizer.step()

    @rule(size=st.integers(1, 3), lead=st.integers(0, 2))
    def managed_epoch(self, size, lead):
        self.run.train(ahead(self.run.split_loader(size), lead))

    @rule()
    def reorder(self):
        self.held.reverse()

    @rule()
    def skip(self):
        self.take()

    @rule()
    def break_off(self):
        self.batches, self.held = iter(self.run.loader), []

    @rule(with_grad=st.booleans())
    def evaluate(self, with_grad):
        self.run.optimizer.zero_grad()
        with torch.set_grad_enabled(with_grad):
            for x in self.run.loader:
                self.run.forward(x)

    @precondition(lambda self: self.mode != "no_op")  # which runs none of the model's hooks
    @rule(in_backward=st.booleans())
    def interrupt(self, in_backward):
        def stop(*args):
            raise Interrupt

        def hook(layer, args, output):
            return output.register_hook(stop) and None if in_backward else stop()

        x = self.take()
        self.run.optimizer.zero_grad()
        with self.run.net.register_forward_hook(hook), pytest.raises(Interrupt):
            self.run.forward(x).sum().backward()

    @rule()
    def save(self):
        self.files.append(io.BytesIO())
        run = self.run
        run.engine.save_checkpoint(path=self.files[-1], module=run.model, optimizer=run.optimizer)

    @precondition(lambda self: self.files)
    @rule(place=st.integers(0, 3))
    def load(self, place):
        run, file = self.run, self.files[place % len(self.files)]
        file.seek(0)
        run.engine.load_checkpoint(path=file, module=run.model, optimizer=run.optimizer)

    @rule()
    def resume_from_the_optimizer(self):
        state, self.earlier = self.run.optimizer.state_dict(), self.earlier + len(self.run.releases)
        self.run = Counting(self.mode, **self.options)
        self.run.optimizer.load_state_dict(state)
        self.break_off()

    @rule()
    def go_on_with_a_copy(self):
        run = self.run
        run.optimizer.zero_grad()
        parts = run.net, run.model, run.optimizer
        run.net, run.model, run.optimizer = copy.deepcopy(parts, {id(run): run})

    @invariant()
    def each_release_is_counted_once(self):
        assert self.run.engine.steps == self.earlier + len(self.run.releases)

    @invariant()
    def the_guarantee_is_as_stated(self):
        assert self.run.most_uses <= 1
        assert self.run.doubts == []


def may_be_refused(move):
    def attempt(self, **arguments):
        try:
            move(self, **arguments)
        except ValueError:
            self.run.optimizer.zero_grad()

    attempt.__name__ = move.__name__
    return attempt


class AnyLoop(SoundLoop):
    """Mistakes too: each release keeps the bound that it is counted at, or there is a doubt."""

    must_doubt = False

    @rule()
    @may_be_refused
    def step(self):
        self.run.step(self.take())

    @rule()
    @may_be_refused
    def split(self):
        self.run.step_in_parts(self.take().split(2))

    @rule(size=st.integers(1, 3))
    @may_be_refused
    def accumulate_parts(self, size):
        SoundLoop.accumulate_parts(self, size)

    @rule(size=st.integers(1, 3), skipped=st.integers(0, 9))
    @may_be_refused
    def managed_epoch(self, size, skipped):
        self.run.train(x for i, x in enumerate(self.run.split_loader(size)) if i != skipped)

    @rule()
    @may_be_refused
    def step_twice(self):
        x = self.take()
        self.run.train([x, x])
        self.must_doubt |= self.options["poisson_sampling"]  # fixed ones need no amplification

    @rule()
    @may_be_refused
    def join_by_signals(self):
        for is_skipped in True, False:
            x = self.take()
            self.run.optimizer.signal_skip_step(is_skipped)
            self.run.step(x)

    @rule()
    @may_be_refused
    def accumulate(self):
        self.run.optimizer.zero_grad()
        for _ in range(2):
            self.run.backward(self.take())
        self.run.optimizer.step()

    @rule()
    @may_be_refused
    def leave_a_split(self):
        self.run.optimizer.signal_skip_step(True)
        self.run.step(self.take()[:1])

    @rule()
    @may_be_refused
    def use_a_part_twice(self):
        x = self.take()
        self.run.step_in_parts([x[:1], x])

    @invariant()
    def the_guarantee_is_as_stated(self):
        run = self.run
        multipliers = [z for z, _, steps in run.engine.accountant.history for _ in range(steps)]
        pairs = zip(reversed(run.releases), reversed(multipliers), strict=False)
        broken = [release for release, z in pairs if release.max() * z > 1 + 1e-6]
        assert run.doubts or not (broken or self.must_doubt)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("machine", [SoundLoop, AnyLoop])
def test_any_sequence(machine, mode):
    examples = 60 if mode == "one_pass" else 15
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run_machine(
            type(machine.__name__, (machine,), {"mode": mode}),
            settings=settings(
                max_examples=examples, stateful_step_count=20, phases=[Phase.generate]
            ),
        )

"""A clock for tuning, by which each form takes as long as a test says."""

from graphfix.frontends.tuning import contest


def rig(monkeypatch, rounds=3, **seconds):
    """A form that is not named takes 10 s. Returns the list of the forms that have had turns."""
    now, turns, hand_out = [0.0], [], contest.Contest.next

    def noting(self):
        form = hand_out(self)
        turns.append(form.name)
        return form

    def clock():
        now[0] += seconds.get(turns[-1], 10.0)
        return now[0]

    monkeypatch.setattr(contest.Contest, "next", noting)
    monkeypatch.setattr(contest, "clock", clock)
    if rounds is not None:
        monkeypatch.setattr(contest, "ROUNDS", rounds)
        monkeypatch.setattr(contest, "_SAFE_ROUNDS", rounds)
    return turns

import time

import torch

from lockstep_generator.kernels.cpu.team import Launch, Program, Team


def next_row(item, _, above, below, width):
    below[item] = above[(item + 1) % width] + above[(item + 7) % width] // 2 % 1000


def test_a_launch_sees_all_of_the_one_before_with_more_threads_than_cores():
    table = torch.zeros(200, 33, dtype=torch.int64)
    program = Program(
        [Launch(next_row, 33, (table[i], table[i + 1], 33), grain=1 + i % 5) for i in range(199)]
    )
    team = Team(8)
    for seed in range(30):
        table[0] = expected = torch.arange(33) * seed
        for _ in range(199):
            expected = expected.roll(-1) + expected.roll(-7) // 2 % 1000
        team.run(program)
        assert torch.equal(table[-1], expected)
    team.close()


def test_idle_threads_go_to_sleep():
    team = Team(3)
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in team._threads]

    def used():
        return [time.clock_gettime(clock) for clock in clocks]

    before = None
    while before != (before := used()):  # A thread that spins for ever runs into the time limit.
        time.sleep(0.1)
    assert all(thread.is_alive() for thread in team._threads)
    team.close()
    assert not any(thread.is_alive() for thread in team._threads)

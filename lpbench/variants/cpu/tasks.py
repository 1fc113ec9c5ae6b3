"""Divide a kernel's steps among threads, so that no step starts until the one before has ended.

All threads run the same steps, and each step is a loop over numbered tasks:

    task = first_task(queue, task_count)
    while task < task_count:
        ...
        task = next_task(queue, task_count)

Threads draw *tickets* from a shared counter, which numbers the tasks of all steps in a row. A
thread waits only for tasks with earlier tickets, and a running thread holds each of those. So
nothing waits for a thread that starts late, or never.

That holds only if every thread runs the same steps with the same counts. A task must not raise or
leave its loop, or the other threads would wait for it for ever. Code between the loops waits for
nothing, so it must not read what a task writes.

Steps take a few milliseconds each, so waking the threads from Python for each one would be slow.
"""

import numpy as np

from .compiling import kernel_helper
from .layout import NO_TICKET, TaskQueue
from .vectors import read_counter, take_next, yield_processor


def make_queues(threads: int) -> list[TaskQueue]:
    """Return a queue for each thread. They must all be reset before each launch of a kernel."""
    tickets_drawn = np.empty(1, np.int64)
    tasks_finished = np.empty(1, np.int64)
    return [
        TaskQueue(
            threads=threads,
            tickets_drawn=tickets_drawn,
            tasks_finished=tasks_finished,
            ticket=np.empty(1, np.int64),
            earlier_tasks=np.empty(1, np.int64),
        )
        for _ in range(threads)
    ]


def reset_queue(queue: TaskQueue) -> None:
    """Go back to the first task of the first step. No thread may be running a kernel."""
    queue.tickets_drawn[0] = 0
    queue.tasks_finished[0] = 0
    queue.ticket[0] = NO_TICKET
    queue.earlier_tasks[0] = 0


@kernel_helper
def first_task(queue: TaskQueue, task_count: int) -> int:
    """Return the number of a task of this step, or `task_count` if none is left for this thread.

    Before it returns a task, it waits until every task of the earlier steps has finished.
    """
    if queue.ticket[0] == NO_TICKET:
        queue.ticket[0] = take_next(queue.tickets_drawn.ctypes.data)
    earlier_tasks = queue.earlier_tasks[0]
    task: int = queue.ticket[0] - earlier_tasks
    if task >= task_count:
        queue.earlier_tasks[0] += task_count  # The thread keeps its ticket for a later step.
        return task_count
    while read_counter(queue.tasks_finished.ctypes.data) < earlier_tasks:
        yield_processor()
    return task


@kernel_helper
def next_task(queue: TaskQueue, task_count: int) -> int:
    """Count this thread's task as finished, and return its next one as `first_task` does."""
    take_next(queue.tasks_finished.ctypes.data)
    queue.ticket[0] = NO_TICKET
    return first_task(queue, task_count)

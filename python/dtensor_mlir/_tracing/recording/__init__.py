"""Records what traced code reads and changes in Python, by watching each instruction that it runs.

A program stands for later calls only if all that the code read is guarded, and all that it did is
repeated. So the recorder follows the code through every library, and refuses whatever it cannot
see into unless that is known to be pure. Each file uses only earlier ones:

- `frame_internals` and `events`: CPython's frames, and callbacks before its instructions.
- `purity`: which code is recorded, which is trusted, and which is refused.
- `places`, `holding` and `log`: where state is kept, and which places were read and written.
- `accesses`: which places a use of an object touches.
- `opaque_calls`: what a call that is not recorded may read and change.
- `recorder`: what each instruction reads and changes.
"""

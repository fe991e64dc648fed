"""The kernels that are written by hand, as source in the vocabulary of the generated ones.

A kernel gets its arguments (two numbers for each array, then plain numbers) and the table of slots. It returns 0, or
a positive status for an error, or a negative distance to jump.
"""

# The tape is a sequence of calls: [address of the kernel, length of this entry, arguments…]. Where the address is 0,
# or a kernel fails, the driver returns to Python with its position.
DRIVE = """\
def drive(tape, slots, position):
    while tape[position + 1]:
        status = call_address(tape[position], address_of(tape, position + 2), slots) if tape[position] else 1
        if status > 0:
            return position << 16 | status
        position += status if status else tape[position + 1]
    return 0
"""

# Inside a loop each scanned array is seen through a cursor: a slot that moves on by one row at every turn.
POINT = """\
def point(args, slots):
    slots[args[2]] = address_of(operand(args, slots, 0, uint8), 0)
    return 0
"""
OPEN_LOOP = """\
def open_loop(args, slots):
    slots[args[2]] = operand(args, slots, 0, int64)[0]
    return 0
"""
CLOSE_LOOP = """\
def close_loop(args, slots):
    counter, cursors = args[0], args[1]
    for i in range(cursors):
        slots[counter + 1 + i] += args[2 + i]
    slots[counter] -= 1
    return args[2 + cursors] if slots[counter] else 0
"""

# In a loop, the rows that a later turn will need are fetched meanwhile: waiting for memory would cost more than a step.
TAKE = """\
def take(args, slots):
    table, rows = operand(args, slots, 0, {dtype}), operand(args, slots, 1, int64)
    out = operand(args, slots, 2, {dtype})
    count, length, width, stride = args[6], args[7], args[8], args[9]
    counter, turns_ahead, ahead = args[10], args[11], args[12]
    for i in range(count):
        if turns_ahead and slots[counter] > turns_ahead:
            for j in range(0, min(width, 32 * {line}) + {line} - 1, {line}):
                prefetch(table, rows[ahead + i] * stride + j)
        row = rows[i] + (length if rows[i] < 0 else 0)
        if row < 0 or row >= length:
            return 1
        for j in range(0, width, {lanes}):
            store(out, i * width + j, load(table, row * stride + j{live}){live})
    return 0
"""
SCATTER = """\
def scatter(args, slots):
    values, rows = operand(args, slots, 0, {dtype}), operand(args, slots, 1, int64)
    table = operand(args, slots, 2, {dtype})
    count, length, width, stride = args[6], args[7], args[8], args[9]
    for i in range(count):
        row = rows[i] + (length if rows[i] < 0 else 0)
        if row < 0 or row >= length:
            return 1
        for j in range(0, width, {lanes}):
            old, new = load(table, row * width + j{live}), load(values, i * stride + j{live})
            store(table, row * width + j, {result}{live})
    return 0
"""

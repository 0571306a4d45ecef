"""An emulator of PTX, the assembly language of NVIDIA's GPUs, so that compiled Triton kernels run without one.

A register is a numpy array with a value for each thread, and global memory is this process's memory. The warps of all
blocks are split at random into two groups. Each group runs as far as its next barrier before the other one starts, so
a missing barrier gives wrong results. A misaligned access, or one outside shared memory, raises `FaultError`.

It knows only the instructions that our kernels compile to. It says nothing about ptxas, memory ordering or speed.
"""

import operator
import re
from typing import NamedTuple

import numpy as np

from refit.pipeline.memory.bits import at_address

WARP = 32
TYPES = {f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)}
TYPES |= {f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)}
TYPES |= {"f16": np.dtype("f2"), "f32": np.dtype("f4"), "pred": np.dtype(bool)}
U16, U32, U64 = (TYPES[name] for name in ("u16", "u32", "u64"))


class FaultError(Exception):
    """A GPU would have ended the launch."""


class Instruction(NamedTuple):
    """`@%p1 ld.global.b32 %r1, [%rd1]` has the guard `%p1`, the name `ld`, two modifiers and two operands."""

    guard: str | None
    name: str
    modifiers: list[str]
    operands: list[str]

    @property
    def type(self):
        return TYPES[self.modifiers[-1]]


class Kernel:
    def __init__(self, ptx, warps, shared_bytes):
        self.warps, self.shared_bytes = warps, shared_bytes
        self.instructions, self.labels, self.jump_tables = [], {}, {}
        body = ptx[ptx.index("\n{", ptx.index(".entry")) :].partition(".section")[0]
        body = re.sub(r"//.*|\.(loc|file)\s.*|\.(reg|pragma) [^;]*;", "", body)
        for statement in body.split(";"):
            self._parse(statement.lstrip("{} \t\n"))
        # A run of instructions ends before each of these, so that threads which have parted can meet again.
        self.meetings = {*self.labels.values()}
        self.meetings |= {at for at, each in enumerate(self.instructions) if each.name in _OF_WHOLE_WARPS}

    def _parse(self, statement):
        if table := re.search(r"(\$?\w+):\s*\.branchtargets(.*)", statement, re.S):
            self.jump_tables[table[1]] = re.findall(r"\$\w+", table[2])
            statement = statement[: table.start()]
        while label := re.match(r"(\$\w+):[{}\s]*", statement):
            self.labels[label[1]], statement = len(self.instructions), statement[label.end() :]
        if statement:
            guard, opcode, rest = re.match(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement, re.S).groups()
            name, *modifiers = opcode.replace("::cta", "").split(".")
            operands = [text.strip() for text in re.findall(r"\{[^}]*\}|[^,\s][^,]*", rest)]
            self.instructions.append(Instruction(guard, name, modifiers, operands))

    def launch(self, blocks, parameters, random):
        shared = np.full((blocks, -(-self.shared_bytes // 16) * 16), 0xA5, np.uint8)
        halves = np.array_split(random.permutation(self.warps), min(self.warps, 2))
        groups = [Threads(self, random.permutation(blocks), warps, parameters, shared) for warps in halves]
        with np.errstate(all="ignore"):  # integers wrap, and threads that are switched off divide by zero
            while groups := [group for group in groups if not group.done.all()]:
                for number in random.permutation(len(groups)):
                    groups[number].run_to_barrier()


_OF_WHOLE_WARPS = ("shfl", "redux", "ldmatrix", "stmatrix")
_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "rem": np.fmod,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,  # toward zero
    "popc": np.bitwise_count,
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_COMPARISONS["nan"] = lambda a, b: np.isnan(a) | np.isnan(b)


class Threads:
    """Some warps of every block. The method `do_NAME` runs an instruction for the threads that are `active`."""

    def __init__(self, kernel, blocks, warps, parameters, shared):
        self.kernel, self.parameters, self.shared = kernel, parameters, shared
        in_block = (WARP * warps[:, None] + np.arange(WARP)).ravel()
        self.block, thread = np.repeat(blocks, len(in_block)), np.tile(in_block, len(blocks))
        self.lane = thread % WARP
        self.first_of_warp = np.arange(len(thread)) - self.lane
        special = {"%tid.x": thread, "%ctaid.x": self.block, "%laneid": self.lane, "global_smem": 0 * thread}
        self.registers = {name: values.astype(U64) for name, values in special.items()}
        self.unset = np.full(len(thread), 0xA5A5A5A5A5A5A5A5, U64)
        self.next = np.zeros(len(thread), np.int64)  # each thread's next instruction
        self.done, self.at_barrier, self.active = np.zeros((3, len(thread)), bool)

    def run_to_barrier(self):
        self.at_barrier[:] = False
        while (ready := ~(self.done | self.at_barrier)).any():
            self._run(*self._earliest(ready))

    def _earliest(self, ready):
        """The first instruction that some threads can run, and those threads."""
        for place in np.unique(self.next[ready]).tolist():
            there = ready & (self.next == place)
            if self.kernel.instructions[place].name in _OF_WHOLE_WARPS:
                there = np.repeat(there.reshape(-1, WARP).all(1), WARP)
            if there.any():
                return place, there
        raise FaultError("a warp waits for threads that never come")

    def _run(self, place, there):
        while True:
            instruction, place = self.kernel.instructions[place], place + 1
            self.active = there & self.read(instruction.guard, TYPES["pred"]) if instruction.guard else there
            last = place in self.kernel.meetings or instruction.name in ("bra", "brx", "bar", "ret")
            if last:
                self.next[there] = place
            if self.active.any():
                method = "do_arithmetic" if instruction.name in _ARITHMETIC else f"do_{instruction.name}"
                getattr(self, method)(instruction, *instruction.operands)
            if last:
                return

    def read(self, operand, kind):
        if operand[0] == "!":
            return ~self.read(operand[1:], kind)
        if operand[0] in "-0123456789":
            number = int(operand.rstrip("U").replace("0f", "0x", operand.startswith("0f")), 0)
            bits = np.full_like(self.unset, number % 2**64)
        else:
            bits = self.registers.get(operand, self.unset)
        return bits.astype(f"u{kind.itemsize}").view(kind) if kind.kind == "f" else bits.astype(kind)

    def write(self, operand, values):
        bits = (values.view(f"u{values.itemsize}") if values.dtype.kind == "f" else values).astype(U64)
        self.registers[operand] = np.where(self.active, bits, self.registers.get(operand, self.unset))

    # Control

    def do_bra(self, _, label):
        self.next[self.active] = self.kernel.labels[label]

    def do_brx(self, _, index, table):
        places = np.array([self.kernel.labels[label] for label in self.kernel.jump_tables[table]])
        self.next[self.active] = places[self.read(index, U32)[self.active]]

    def do_bar(self, instruction, *_):
        if "warp" not in instruction.modifiers:  # a warp's threads already run together
            self.at_barrier |= self.active

    def do_ret(self, _):
        self.done |= self.active

    # Arithmetic

    def do_arithmetic(self, instruction, target, *sources):
        operation = _ARITHMETIC[instruction.name]
        if instruction.modifiers[-1].endswith("16x2"):
            halves = (self.read(source, U32).view(TYPES[instruction.modifiers[-1][:3]]) for source in sources)
            self.write(target, operation(*halves).view(U32))
        else:
            self.write(target, operation(*(self.read(source, instruction.type) for source in sources)))

    def do_mad(self, instruction, target, left, right, addend):
        kind = instruction.type
        factors = [self.read(factor, kind) for factor in (left, right)]
        if {"wide", "hi"} & set(instruction.modifiers):
            kind = np.dtype(f"{kind.kind}{2 * kind.itemsize}")
        product = factors[0].astype(kind) * factors[1].astype(kind)
        if "hi" in instruction.modifiers:
            kind, product = instruction.type, (product >> 4 * kind.itemsize).astype(instruction.type)
        self.write(target, product + self.read(addend, kind) if addend else product)

    def do_mul(self, instruction, target, left, right):
        self.do_mad(instruction, target, left, right, None)

    def do_shl(self, instruction, target, value, distance):
        self._shift(np.left_shift, instruction.type, target, value, distance)

    def do_shr(self, instruction, target, value, distance):
        self._shift(np.right_shift, instruction.type, target, value, distance)

    def _shift(self, shift, kind, target, value, distance):
        """Both numpy and PTX take a distance past the type's width to shift everything out."""
        self.write(target, shift(self.read(value, kind), np.minimum(self.read(distance, U32), 64).astype(kind)))

    def do_bfe(self, instruction, target, value, start, length):
        """Extract a field of bits."""
        kind = instruction.type
        spare = 8 * kind.itemsize - self.read(length, kind)
        self.write(target, self.read(value, kind) << (spare - self.read(start, kind)) >> spare)

    def do_prmt(self, _, target, low, high, selector):
        """Each nibble of the selector picks one of eight bytes, or with its top bit set, that byte's sign."""
        source = np.column_stack([self.read(low, U32), self.read(high, U32)]).view(np.int8)
        nibbles = self.read(selector, U32)[:, None] >> np.arange(0, 16, 4) & 15
        picked = np.take_along_axis(source, nibbles & 7, 1)
        self.write(target, np.where(nibbles & 8, picked >> 7, picked).view(U32).ravel())

    def do_setp(self, instruction, target, left, right):
        comparison, _ = instruction.modifiers
        self.write(target, _COMPARISONS[comparison](*(self.read(side, instruction.type) for side in (left, right))))

    def do_selp(self, instruction, target, if_true, if_false, condition):
        choices = (self.read(choice, instruction.type) for choice in (if_true, if_false))
        self.write(target, np.where(self.read(condition, TYPES["pred"]), *choices))

    def do_cvt(self, instruction, target, *sources):
        *rounding, wanted, _ = instruction.modifiers
        assert rounding in ([], ["rn"]), instruction
        converted = [self.read(source, instruction.type).astype(TYPES[wanted.partition("x")[0]]) for source in sources]
        self.write(target, converted[0] if len(sources) == 1 else _packed(converted[::-1]))

    def do_mov(self, instruction, target, source):
        """With braces, it packs several registers into one or unpacks them."""
        targets, sources, kind = _vector(target), _vector(source), instruction.type
        if len(sources) > 1:
            self.write(
                target, _packed([self.read(part, np.dtype(f"u{kind.itemsize // len(sources)}")) for part in sources])
            )
        elif len(targets) > 1:
            parts = self.read(source, kind).view(f"u{kind.itemsize // len(targets)}").reshape(-1, len(targets))
            for part, values in zip(targets, parts.T, strict=True):
                self.write(part, values)
        else:
            self.write(target, self.read(source, kind))

    # Memory

    def _address(self, operand, kind):
        return sum(self.read(term.strip(), kind) for term in operand.strip("[] ").split("+")).astype(np.int64)

    def _locate(self, instruction, operand, count=1):
        """Memory as an array of the instruction's type, and in it the `count` elements of each active thread."""
        kind, in_shared = instruction.type, "shared" in instruction.modifiers
        addresses, nbytes = self._address(operand, U32 if in_shared else U64)[self.active], count * kind.itemsize
        if (addresses % nbytes).any():
            raise FaultError(f"misaligned address in {instruction}")
        if in_shared:
            memory, addresses = self.shared.ravel(), self._in_shared(addresses, nbytes)
        else:
            lowest = int(addresses.min())
            memory, addresses = at_address(lowest, int(addresses.max()) + nbytes - lowest, 1), addresses - lowest
        return memory.view(kind), addresses[:, None] // kind.itemsize + np.arange(count)

    def _in_shared(self, addresses, nbytes):
        if addresses.max() + nbytes > self.kernel.shared_bytes:
            raise FaultError("an address outside shared memory")
        return addresses + self.block[self.active] * self.shared.shape[1]

    def _write_active(self, target, values):
        spread = np.zeros(len(self.active), values.dtype)
        spread[self.active] = values
        self.write(target, spread)

    def do_ld(self, instruction, target, address):
        if "param" in instruction.modifiers:
            value = self.parameters[int(re.search(r"_param_(\d+)", address)[1])]
            self.write(target, self.read(str(value), instruction.type))
            return
        memory, places = self._locate(instruction, address, len(_vector(target)))
        for part, values in zip(_vector(target), memory[places].T, strict=True):
            self._write_active(part, values)

    def do_st(self, instruction, address, source):
        memory, places = self._locate(instruction, address, len(_vector(source)))
        memory[places] = np.column_stack([self.read(part, instruction.type)[self.active] for part in _vector(source)])

    def do_atom(self, instruction, target, address, addend):
        assert "add" in instruction.modifiers, instruction
        memory, places = self._locate(instruction, address)
        before = self.read(addend, instruction.type)[self.active]
        for number, place in enumerate(places.ravel()):
            before[number], memory[place] = memory[place], memory[place] + before[number]
        self._write_active(target, before)

    # Instructions of whole warps

    def do_shfl(self, instruction, target, source, amount, *_):
        """Each thread takes another lane's value."""
        amount = self.read(amount, U32).astype(np.int64)
        lanes = {
            "bfly": self.lane ^ amount,
            "idx": amount % WARP,
            "up": np.where(self.lane >= amount, self.lane - amount, self.lane),
        }[instruction.modifiers[1]]
        self.write(target, self.read(source, U32)[self.first_of_warp + lanes % WARP])

    def do_redux(self, instruction, target, source, _):
        reduction = {"add": np.add, "max": np.maximum, "or": np.bitwise_or}[instruction.modifiers[1]]
        values = self.read(source, instruction.type).reshape(-1, WARP)
        self.write(target, np.repeat(reduction.reduce(values, 1, instruction.type), WARP))

    def _matrix_places(self, instruction, address, number):
        """Lanes 8n to 8n+7 give the rows of matrix n, which has 8 by 8 halves. Gives the places of each lane's two."""
        rows, columns = (self.lane // 4)[:, None], (2 * (self.lane % 4))[:, None] + np.arange(2)
        rows, columns = np.broadcast_arrays(*((columns, rows) if "trans" in instruction.modifiers else (rows, columns)))
        starts = self._address(address, U32)[self.first_of_warp[:, None] + 8 * number + rows][self.active]
        if (starts % 16).any():
            raise FaultError(f"misaligned address in {instruction}")
        return self._in_shared(starts.T, 16).T // 2 + columns[self.active]

    def do_ldmatrix(self, instruction, target, address):
        places = [self._matrix_places(instruction, address, number) for number in range(len(_vector(target)))]
        for part, pairs in zip(_vector(target), places, strict=True):
            self._write_active(part, _packed(list(self.shared.ravel().view(U16)[pairs].T)))

    def do_stmatrix(self, instruction, address, source):
        for number, part in enumerate(_vector(source)):
            pairs = self.read(part, U32)[self.active].view(U16).reshape(-1, 2)
            self.shared.ravel().view(U16)[self._matrix_places(instruction, address, number)] = pairs


def _vector(operand):
    return [part.strip() for part in operand.strip("{}").split(",")]


def _packed(parts):
    """The first part takes the lowest bits."""
    return np.column_stack(parts).view(f"u{len(parts) * parts[0].itemsize}").ravel()


class Driver:
    """A driver for Triton whose GPU is the emulator. Triton's own JIT, cache and compiler stay as they are."""

    def __init__(self, seed=0):
        self.utils, self.random = self, np.random.default_rng(seed)
        self.kernels = []  # all that were loaded

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", 90, WARP)

    def get_device_properties(self, device):
        return {"max_shared_mem": 48 << 10}

    def load_binary(self, name, binary, shared_bytes, device):
        """Gives a module, a function, registers, spills and the most threads."""
        return name, name, 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        from triton.runtime.cache import get_cache_manager

        with open(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx")) as file:
            self.kernels.append(kernel := Kernel(file.read(), metadata.num_warps, metadata.shared))
        types = list(source.signature.values())

        def launch(blocks, *rest):
            """Triton passes its stream, hooks and other things before the kernel's arguments."""
            arguments = zip(rest[-len(types) :], types, strict=True)
            given = [value for value, kind in arguments if kind != "constexpr"]
            parameters = [value.data_ptr() if hasattr(value, "data_ptr") else int(value) for value in given]
            kernel.launch(blocks, parameters, self.random)

        return launch

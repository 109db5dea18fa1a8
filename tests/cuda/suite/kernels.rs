//! The library's kernels by themselves, launched through cudarc.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use allhands::cuda::cudarc::driver::{CudaSlice, CudaStream, sys};
use allhands::testing::Harness;
use allhands::{DType, Op, Place, RawBuffer};

use crate::rig::{self, download, eventually, upload};

const PTX: &str = concat!(include_str!("../../../src/device/kernels/kernels.ptx"), "\0");
const WINDOW_BYTES: usize = (256 << 10) + 32;
const OPEN: u32 = 7;
const SIGNALLED: u32 = 9;
/// What memory holds where no kernel should write.
const FILLER: u8 = 0xa5;
/// The stages of `relay`.
const AWAITS_REPLAY: usize = 1;
const AWAITS_BEGIN: usize = 2;
const DOWNLOADS: usize = 4;
const UPLOADS: usize = 8;

/// The module, a stream, and pinned memory. With unified addressing, a device sees that at the host's address.
struct Bench {
    stream: Arc<CudaStream>,
    module: sys::CUmodule,
    pinned: Box<Pinned>,
    _workspace: CudaSlice<u64>,
    workspace_address: usize,
}

#[repr(C, align(4096))]
struct Pinned {
    lists: [[AtomicU64; 4096]; 2],
    windows: [[AtomicU8; WINDOW_BYTES]; 2],
    /// The host's, the stream's, and whether a replay may begin.
    flags: [AtomicU32; 3],
    gate: AtomicU32,
}

/// A destination, its bytes, and its sources.
type Move = (usize, usize, Vec<usize>);

struct Random(u64);

impl Bench {
    fn new(rank: usize) -> Self {
        let (stream, mut module) = (rig::stream(rank), null_mut());
        let _workspace = upload(&stream, &[0; 1 + 2 * 4096]);
        stream.context().bind_to_thread().unwrap();
        // SAFETY: zeros are valid atomics, the memory is unpinned before it is freed, and the PTX ends in a null.
        unsafe {
            let memory = std::alloc::alloc_zeroed(std::alloc::Layout::new::<Pinned>());
            let flags = sys::CU_MEMHOSTREGISTER_DEVICEMAP;
            sys::cuMemHostRegister_v2(memory.cast(), size_of::<Pinned>(), flags).result().unwrap();
            sys::cuModuleLoadData(&mut module, PTX.as_ptr().cast()).result().unwrap();
            Self {
                workspace_address: rig::address(&_workspace),
                _workspace,
                stream,
                module,
                pinned: Box::from_raw(memory.cast()),
            }
        }
    }

    /// Runs `moves` in a grid of `blocks`, and waits for them.
    fn run(&self, moves: &[Move], fold: (DType, Op), blocks: u32) {
        self.write_list(0, moves);
        self.pinned.gate.store(OPEN, SeqCst);
        self.launch_moves(fold, blocks);
        self.stream.synchronize().unwrap();
    }

    fn write_list(&self, list: usize, moves: &[Move]) {
        let encode = |(to, bytes, sources): &Move| [&[*to, *bytes, sources.len()], &sources[..]].concat();
        let words = Vec::from_iter(moves.iter().flat_map(encode));
        for (index, word) in [words.len()].iter().chain(&words).enumerate() {
            self.pinned.lists[list][index].store(*word as u64, SeqCst);
        }
    }

    fn launch_moves(&self, (dtype, op): (DType, Op), blocks: u32) {
        let Pinned { lists, gate, flags: [_, signal, _], .. } = &*self.pinned;
        let (gate, reduction) = ([address(gate), OPEN as usize], (dtype as usize) << 8 | op as usize);
        let rest = [self.workspace_address, reduction, address(signal), SIGNALLED as usize];
        self.launch(c"run_step", blocks, &[&[address(lists)][..], &gate, &rest].concat());
    }

    /// The blocks are as large as they may be. A 32-bit parameter is the first half of its word.
    fn launch(&self, name: &CStr, blocks: u32, parameters: &[usize]) {
        let mut pointers = Vec::from_iter(parameters.iter().map(|parameter| address(parameter) as *mut c_void));
        let (mut function, mut threads, stream) = (null_mut(), 0, self.stream.cu_stream());
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK;
        // SAFETY: the tests give each kernel its parameters, and keep its memory until it has ended.
        unsafe {
            sys::cuModuleGetFunction(&mut function, self.module, name.as_ptr()).result().unwrap();
            sys::cuFuncGetAttribute(&mut threads, attribute, function).result().unwrap();
            let (threads, pointers) = (threads as u32, pointers.as_mut_ptr());
            let status = sys::cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, null_mut());
            status.result().unwrap();
        }
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        // A test that fails may leave a relay waiting.
        self.pinned.flags.iter().for_each(|flag| flag.store(i32::MAX as u32, SeqCst));
        let _ = self.stream.synchronize();
        // SAFETY: the stream has finished with both.
        unsafe {
            sys::cuMemHostUnregister(address(&*self.pinned) as *mut c_void);
            sys::cuModuleUnload(self.module);
        }
    }
}

impl Random {
    fn next(&mut self) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0
    }

    fn below(&mut self, limit: usize) -> usize {
        (self.next() >> 8) as usize % limit
    }

    fn bytes(&mut self, count: usize) -> Vec<u8> {
        let words = Vec::from_iter((0..count.div_ceil(8)).map(|_| self.next()));
        bytemuck::cast_slice(&words)[..count].into()
    }
}

fn address<T>(value: &T) -> usize {
    std::ptr::from_ref(value) as usize
}

fn read(memory: &[AtomicU8]) -> Vec<u8> {
    memory.iter().map(|byte| byte.load(SeqCst)).collect()
}

fn write(memory: &[AtomicU8], bytes: &[u8]) {
    memory.iter().zip(bytes).for_each(|(byte, &value)| byte.store(value, SeqCst));
}

#[track_caller]
fn assert_same(found: &[u8], expected: &[u8], what: &str) {
    if found != expected {
        let at = (0..).find(|&at| found[at] != expected[at]).unwrap();
        let near = at / 8 * 8..found.len().min(at / 8 * 8 + 16);
        panic!("{what}: byte {at} differs: {:02x?}, and not {:02x?}", &found[near.clone()], &expected[near]);
    }
}

/// What `rank` gives to a reduction: every pair of special values, then sums that overflow, numbers of like size, and
/// random bits.
fn operands(dtype: DType, rank: usize) -> Vec<u8> {
    let mut random = Random(0x9e37_79b9_7f4a_7c15_u64.wrapping_mul((1 + rank + 16 * dtype as usize) as u64));
    let sign = 1_u64 << (8 * dtype.bytes() - 1);
    // The lowest bit of the exponent. For integers it is only some bit.
    let unit = match dtype {
        DType::F16 => 1 << 10,
        DType::Bf16 => 1 << 7,
        DType::F32 => 1 << 23,
        DType::F64 => 1 << 52,
        _ => 1 << 3,
    };
    let (infinity, one) = (sign - unit, sign / 2 - unit);
    let sizes = [0, 1, unit - 1, unit, one, one + 1, infinity - 1, infinity, infinity + 1, sign - 1];
    let special = |index: usize| sizes[index / 2 % sizes.len()] | (index as u64 % 2 * sign);
    let element = |index: usize| match index {
        0..400 => special([index, index / 20, random.below(20)][rank.min(2)]),
        400..420 => special(index),
        420..500 => (infinity - 1 - random.next() % unit) | if random.below(4) == 0 { sign } else { 0 },
        500..600 => (random.next() % (2 * unit)) | random.next() & sign,
        600..1200 => (one - unit + random.next() % (4 * unit)) | random.next() & sign,
        _ => random.next(),
    };
    (0..1531).map(element).flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.bytes())).collect()
}

fn reductions() -> impl Iterator<Item = (DType, Op)> {
    let all = DType::ALL.iter().flat_map(|&dtype| Op::ALL.iter().map(move |&op| (dtype, op)));
    all.filter(|(dtype, op)| !dtype.is_float() || !matches!(op, Op::BitAnd | Op::BitOr | Op::BitXor))
}

/// The host's result for each of the [`reductions`] of the [`operands`].
fn on_the_host(ranks: usize) -> Vec<Vec<u8>> {
    let results = Harness::new(ranks).configure(|builder| builder.reproducible(true)).run(|group| {
        let operands = Vec::from_iter(DType::ALL.iter().map(|&dtype| operands(dtype, group.rank())));
        Vec::from_iter(reductions().map(|(dtype, op)| {
            let mut bytes = operands[dtype as usize].clone();
            let region = (bytes.as_mut_ptr(), bytes.len() / dtype.bytes());
            // SAFETY: the bytes outlive the call, and nothing else uses them meanwhile.
            let mut buffer = unsafe { RawBuffer::new(&[region], dtype, Place::Host, ()) }.unwrap();
            group.all_reduce(&mut buffer, op).unwrap();
            bytes
        }))
    });
    results.into_iter().next().unwrap()
}

#[test]
fn folds_give_the_hosts_bits_at_any_alignment_and_in_place() {
    let _turn = rig::begin();
    let bench = Bench::new(0);
    for ranks in [2, 3, 5, 16] {
        let operands = |&dtype| Vec::from_iter((0..ranks).map(|rank| operands(dtype, rank)));
        let operands = Vec::from_iter(DType::ALL.iter().map(operands));
        for ((dtype, op), result) in reductions().zip(on_the_host(ranks)) {
            let (size, mut memory, mut moves) = (dtype.bytes(), Vec::new(), Vec::new());
            let mut place = |bytes: &[u8], skew: usize| {
                memory.resize((memory.len() + 1).next_multiple_of(128) + skew, FILLER);
                memory.extend(bytes);
                memory.len() - bytes.len()
            };
            // How far the first source is past a cache line, how much further each next buffer is, and which source is
            // the destination.
            let cases =
                [(0, 0, None), (size, 16, Some(0)), (120, 0, Some(ranks - 1)), (0, size, None), (3, 0, Some(1))];
            for (skew, step, in_place) in cases.into_iter().chain([(1, 1, None)]) {
                let own = operands[dtype as usize].iter().enumerate();
                let sources = Vec::from_iter(own.map(|(rank, bytes)| place(bytes, skew + rank * step)));
                let apart = || place(&vec![FILLER; result.len()], skew + ranks * step);
                moves.push((in_place.map_or_else(apart, |rank| sources[rank]), result.len(), sources));
            }
            memory.extend([FILLER; 64]);
            let buffer = upload(&bench.stream, &memory);
            let base = rig::address(&buffer);
            for (to, bytes, sources) in &mut moves {
                memory[*to..][..*bytes].copy_from_slice(&result);
                sources.iter_mut().chain([to]).for_each(|offset| *offset += base);
            }
            bench.run(&moves, (dtype, op), ranks as u32 - 1);
            assert_same(&download(&buffer), &memory, &format!("{op} of {ranks} x {dtype}"));
        }
    }
}

#[test]
fn a_full_list_of_copies_and_short_folds_runs_in_any_grid() {
    let _turn = rig::begin();
    let (bench, mut random) = (Bench::new(0), Random(1));
    let source = random.bytes(1 << 20);
    let on_device = upload(&bench.stream, &source);
    for blocks in [1, 3, 200] {
        let output = upload(&bench.stream, &vec![FILLER; 4 << 20]);
        let (mut expected, mut moves, mut to) = (vec![FILLER; output.len()], Vec::new(), 0);
        // Three folds and 1020 copies make 4095 words.
        for index in 0..1023 {
            let longest = if index % 200 == 100 { 300_000 } else { [20, 200, 5000][index % 3] };
            let (bytes, count) = (random.below(longest) & !usize::from(index < 3), if index < 3 { 2 } else { 1 });
            to += random.below(20);
            let from = [16, 4, 1][random.below(3)] * random.below(1000) + to % 16;
            let fill = if count == 2 { &vec![0; bytes] } else { &source[from..][..bytes] };
            expected[to..][..bytes].copy_from_slice(fill);
            moves.push((rig::address(&output) + to, bytes, vec![rig::address(&on_device) + from; count]));
            to += bytes;
        }
        bench.run(&moves, (DType::U16, Op::BitXor), blocks);
        assert_eq!(bench.pinned.lists[0][0].load(SeqCst), 4095);
        assert_same(&download(&output), &expected, &format!("{blocks} blocks"));
    }
}

#[test]
fn moves_reach_pinned_memory_that_changes_between_launches() {
    let _turn = rig::begin();
    let (bench, mut random) = (Bench::new(0), Random(2));
    let ([from, to], own) = (&bench.pinned.windows, random.bytes(10_001));
    let on_device = upload(&bench.stream, &own);
    for _ in 0..3 {
        let theirs = random.bytes(own.len());
        write(from, &theirs);
        bench.run(&[(address(to), own.len(), vec![address(from), rig::address(&on_device)])], (DType::U8, Op::Max), 2);
        let expected = Vec::from_iter(own.iter().zip(theirs).map(|(&own, theirs)| own.max(theirs)));
        assert_same(&read(&to[..own.len()]), &expected, "the maximum");
    }
}

/// The second list reads what other blocks wrote in the first, and overwrites what they read. The largest grid does not
/// fit on a device at once.
#[test]
fn a_step_runs_its_lists_in_order_and_signals_when_the_host_can_read_all() {
    let _turn = rig::begin();
    let (bench, mut random) = (Bench::new(0), Random(4));
    let Pinned { windows: [window, _], flags: [_, signal, _], gate, .. } = &*bench.pinned;
    let (bytes, half) = (256 << 10, 128 << 10);
    let buffer = upload(&bench.stream, &vec![FILLER; bytes]);
    let (own, pinned) = (rig::address(&buffer), address(window));
    bench.write_list(0, &[(own, bytes, vec![pinned])]);
    bench.write_list(1, &[(pinned, half, vec![own + half]), (pinned + half, half, vec![own])]);
    gate.store(OPEN, SeqCst);
    for blocks in [1, 2, 7, 100, 1000].repeat(4) {
        let mut expected = random.bytes(bytes);
        write(window, &expected);
        expected.rotate_left(half);
        bench.launch_moves((DType::U8, Op::Sum), blocks);
        eventually(|| signal.swap(0, SeqCst) == SIGNALLED);
        assert_same(&read(&window[..bytes]), &expected, &format!("{blocks} blocks"));
    }
}

#[test]
fn the_gate_and_the_list_count_as_they_are_when_the_kernel_runs() {
    let _turn = rig::begin();
    let bench = Bench::new(0);
    let buffer = upload(&bench.stream, &[1_u8, 2, 3]);
    let (base, fold) = (rig::address(&buffer), (DType::U8, Op::Sum));
    bench.run(&[], fold, 2);
    for (gate, source, expected) in [(OPEN + 1, 8, [1, 2, 3]), (0, base + 1, [1, 2, 3]), (OPEN, base + 2, [3, 2, 3])] {
        let hold = rig::Hold::new(&bench.stream);
        bench.launch_moves(fold, 2);
        bench.write_list(0, &[(base, 1, vec![source])]);
        bench.pinned.gate.store(gate, SeqCst);
        drop(hold);
        assert_eq!(download(&buffer), expected);
        assert_eq!(bench.pinned.flags[1].swap(0, SeqCst), SIGNALLED);
    }
}

#[test]
fn a_relay_follows_the_hosts_flags_at_any_alignment() {
    let _turn = rig::begin();
    let (bench, mut random) = (Bench::new(0), Random(3));
    let Pinned { windows: [down, up], flags: [host, stream, is_ready], .. } = &*bench.pinned;
    let lengths = [[8192; 2], [0, 5], [5, 0], [1, 33], [16, 16], [1000, 70_001], [256 << 10, 4], [4, 256 << 10]];
    let skews = [[0; 4], [4, 0, 0, 8], [1, 6, 15, 2]];
    let cases = lengths.into_iter().flat_map(|lengths| skews.map(|skews| (lengths, skews)));
    for (index, ([input_bytes, output_bytes], [input_at, down_at, up_at, output_at])) in cases.enumerate() {
        let (sent, answer) = (random.bytes(input_bytes + 16), random.bytes(output_bytes));
        let whole = DOWNLOADS | UPLOADS;
        let stages = [whole, AWAITS_BEGIN | whole, AWAITS_REPLAY | AWAITS_BEGIN | whole, DOWNLOADS][index % 4];
        let [awaits_replay, awaits_begin, is_whole] =
            [AWAITS_REPLAY, AWAITS_BEGIN, UPLOADS].map(|stage| stages & stage != 0);
        let (input, output) = (upload(&bench.stream, &sent), upload(&bench.stream, &vec![FILLER; output_bytes + 32]));
        let padded = |bytes: &[u8], at: usize| [&[FILLER; 32][..at], bytes, &[FILLER; 32][at..]].concat();
        let down = &down[..input_bytes + 32];
        write(down, &vec![FILLER; down.len()]);
        [host, stream, is_ready].iter().for_each(|flag| flag.store(0, SeqCst));
        let download_part = [rig::address(&input) + input_at, address(&down[down_at]), input_bytes];
        let upload_part = [address(&up[up_at]), rig::address(&output) + output_at, output_bytes];
        let launch = |stages, limit_ns| {
            bench.launch(c"relay", 1, &[download_part, upload_part, [address(host), stages, limit_ns]].concat());
        };
        launch(stages, if is_whole { 60_000_000_000 } else { 1000 });
        let rests_at = |value| {
            eventually(|| stream.load(SeqCst) == value);
            std::thread::sleep(std::time::Duration::from_millis(2));
            assert_eq!(stream.load(SeqCst), value);
        };
        if awaits_begin {
            rests_at(0);
            is_ready.store(1, SeqCst);
            rests_at(awaits_replay.into());
            assert_eq!(down[down_at].load(SeqCst), FILLER);
            host.store(1, SeqCst);
        }
        rests_at(2);
        assert_same(&read(down), &padded(&sent[input_at..][..input_bytes], down_at), "the download");
        write(&up[up_at..], &answer);
        if is_whole {
            // The second is what a call that fails writes.
            host.store([2, i32::MAX as u32][index / 4 % 2], SeqCst);
        } else {
            launch(UPLOADS, 0);
        }
        rests_at(3);
        assert_same(&download(&output), &padded(&answer, output_at), "the upload");
    }
}

#[test]
fn a_graph_replays_moves_with_a_new_list() {
    let _turn = rig::begin();
    let bench = Bench::new(0);
    let (buffer, fold) = (upload(&bench.stream, &[1_u32, 2, 3]), (DType::U32, Op::Sum));
    let base = rig::address(&buffer);
    bench.run(&[], fold, 1);
    bench.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    bench.launch_moves(fold, 1);
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = bench.stream.end_capture(flags).unwrap().unwrap();
    for (source, expected) in [(4, [3, 2, 3]), (8, [6, 2, 3])] {
        bench.write_list(0, &[(base, 4, vec![base, base + source])]);
        graph.launch().unwrap();
        assert_eq!(download(&buffer), expected);
    }
}

/// The child opens its parent's memory, and doubles it.
#[test]
fn moves_reach_the_memory_of_another_process() {
    let _turn = rig::begin();
    let (bench, values, mut address) = (Bench::new(0), rig::values(0, 5000), 0);
    let (stream, bytes) = (bench.stream.cu_stream(), size_of_val(&values[..]));
    let (mut handle, flags) = (sys::CUipcMemHandle { reserved: [0; 64] }, 1);
    if let Ok(text) = std::env::var(rig::CHILD) {
        handle.reserved.iter_mut().zip(text.split(' ')).for_each(|(byte, text)| *byte = text.parse().unwrap());
        // SAFETY: the parent keeps the memory until this process has ended.
        unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags).result().unwrap() };
        bench.run(&[(address as usize, bytes, vec![address as usize; 2])], (DType::I32, Op::Sum), 2);
        // SAFETY: the kernel has ended.
        return unsafe { sys::cuIpcCloseMemHandle(address).result().unwrap() };
    }
    let mut found = vec![0; values.len()];
    // SAFETY: the copies are of the allocation's size, and each is waited for.
    unsafe {
        sys::cuMemAlloc_v2(&mut address, bytes).result().unwrap();
        sys::cuMemcpyHtoDAsync_v2(address, values.as_ptr().cast(), bytes, stream).result().unwrap();
        bench.stream.synchronize().unwrap();
        sys::cuIpcGetMemHandle(&mut handle, address).result().unwrap();
        assert!(sys::cuIpcOpenMemHandle_v2(&mut 0, handle, flags).result().is_err());
        let text = handle.reserved.map(|byte| byte.to_string()).join(" ");
        let output = rig::child("kernels::moves_reach_the_memory_of_another_process", text).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        sys::cuMemcpyDtoHAsync_v2(found.as_mut_ptr().cast(), address, bytes, stream).result().unwrap();
        bench.stream.synchronize().unwrap();
        sys::cuMemFree_v2(address).result().unwrap();
    }
    assert!(found == Vec::from_iter(values.iter().map(|value| 2 * value)));
}

#[test]
fn the_stand_in_aborts_at_a_move_that_a_device_could_not_make() {
    let _turn = rig::begin();
    let Some(_) = rig::stand_in_for("checking addresses") else { return };
    if std::env::var_os(rig::CHILD).is_none() {
        let test = "kernels::the_stand_in_aborts_at_a_move_that_a_device_could_not_make";
        let output = rig::child(test, "1").output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stderr).contains("neither live device memory"), "{output:?}");
    }
    let (bench, unpinned) = (Bench::new(0), 0_u8);
    // SAFETY: it only sets a limit, which keeps the abort from leaving a core file.
    unsafe { libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 }) };
    bench.run(&[(address(&bench.pinned.windows), 1, vec![address(&unpinned)])], (DType::U8, Op::Sum), 1);
}

//! What a cubin says of its kernels.

use gpu_jit::Module;

/// A kind of record in the section `.nv.info`.
const FRAME_SIZE: u8 = 0x11;

/// The records of one kind in an ELF file's `.nv.info`: a number for each function.
fn records(elf: &[u8], kind: u8) -> Vec<usize> {
    let number =
        |at: usize, bytes: usize| elf[at..at + bytes].iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte));
    let header = |section: usize| number(0x28, 8) + section * number(0x3a, 2);
    let names = number(header(number(0x3e, 2)) + 0x18, 8);
    let is_info = |&header: &usize| elf[names + number(header, 4)..].starts_with(b".nv.info\0");
    let info = (0..number(0x3c, 2)).map(header).find(is_info).expect("a cubin has .nv.info");
    let (mut at, mut found) = (number(info + 0x18, 8), Vec::new());
    while at < number(info + 0x18, 8) + number(info + 0x20, 8) {
        // A record of format 4 has a length, and then the function's symbol and the number.
        found.extend((elf[at + 1] == kind).then(|| number(at + 8, 4)));
        at += 4 + if elf[at] == 4 { number(at + 2, 2) } else { 0 };
    }
    found
}

/// For each function, its bytes of local memory, where spilled registers go.
pub fn frame_sizes(module: &Module) -> Vec<usize> {
    let folder = tempfile::tempdir().unwrap();
    module.save(folder.path().join("module")).unwrap();
    let files = folder.path().join("module").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let cubins = files.filter(|path| path.extension().is_some_and(|ending| ending == "cubin"));
    cubins.flat_map(|path| records(&std::fs::read(path).unwrap(), FRAME_SIZE)).collect()
}

//! The modules of the library, the detectors and the CPU back end import each other without cycles.
//!
//! The imports are the paths that start with `crate` or `super`, in `use` declarations and in expressions. The parser
//! relies on rustfmt's layout, and ignores comments and `mod tests`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// The segments of a path, from the crate root.
type ModulePath = Vec<String>;
/// For each module, the modules that it imports.
type ImportGraph = BTreeMap<String, BTreeSet<String>>;

/// Splits `source` into identifiers, `::` and single punctuation characters.
fn tokenize(source: &str) -> Vec<&str> {
    let is_identifier_char = |character: char| character.is_alphanumeric() || character == '_';
    let mut tokens = Vec::new();
    let lines = source.lines().take_while(|line| *line != "mod tests {");
    for line in lines.filter(|line| !line.trim_start().starts_with("//")) {
        let mut rest = line.trim_start();
        while let Some(first) = rest.chars().next() {
            let length = match rest.find(|character| !is_identifier_char(character)) {
                Some(0) if rest.starts_with("::") => 2,
                Some(0) => first.len_utf8(),
                end => end.unwrap_or(rest.len()),
            };
            tokens.push(&rest[..length]);
            rest = rest[length..].trim_start();
        }
    }
    tokens
}

/// Consumes a path or a `use` tree that is relative to `prefix`, and appends each of its absolute paths to `paths`.
fn parse_tree(tokens: &mut &[&str], mut prefix: ModulePath, paths: &mut Vec<ModulePath>) {
    while let Some(&token) = tokens.split_off_first() {
        match token {
            "{" => {
                while tokens.first() != Some(&"}") {
                    parse_tree(tokens, prefix.clone(), paths);
                    // The separator, and any `as NAME` before it.
                    while tokens[0] != "}" && tokens.split_off_first() != Some(&",") {}
                }
                tokens.split_off_first();
                return;
            }
            "crate" => prefix.clear(),
            "super" => drop(prefix.pop()),
            "self" => {}
            _ => prefix.push(token.into()),
        }
        if tokens.first() != Some(&"::") {
            break;
        }
        tokens.split_off_first();
    }
    paths.push(prefix);
}

/// Returns the absolute paths in `source`, the code of `module`, that start with `crate` or `super` or follow `use`.
fn list_paths(source: &str, module: &[String]) -> Vec<ModulePath> {
    let tokens = tokenize(source);
    let mut rest = &tokens[..];
    let mut paths = Vec::new();
    loop {
        match rest {
            [] => return paths,
            ["crate" | "super", "::", ..] => parse_tree(&mut rest, module.into(), &mut paths),
            ["use", _, "::", ..] => {
                rest = &rest[1..];
                parse_tree(&mut rest, module.into(), &mut paths);
            }
            _ => rest = &rest[1..],
        }
    }
}

/// Returns the paths in the files under `directory`, each with the module of its file. `module` is that of `directory`.
fn list_imports(directory: &Path, module: &[String]) -> Vec<(ModulePath, ModulePath)> {
    let mut imports = Vec::new();
    for entry in directory.read_dir().unwrap() {
        let path = entry.unwrap().path();
        let stem = path.file_stem().unwrap().to_str().unwrap();
        let importer = if ["lib", "mod"].contains(&stem) { module.into() } else { [module, &[stem.into()]].concat() };
        if path.is_dir() {
            imports.extend(list_imports(&path, &importer));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let paths = list_paths(&fs::read_to_string(&path).unwrap(), &importer);
            imports.extend(paths.into_iter().map(|imported| (importer.clone(), imported)));
        }
    }
    imports
}

/// Returns the imports among the children of `parent`. An item that `parent` re-exports belongs to its defining child.
fn build_graph(imports: &[(ModulePath, ModulePath)], parent: &[String]) -> ImportGraph {
    let get_child = |path: &ModulePath| path.strip_prefix(parent)?.first().cloned();
    let children = BTreeSet::from_iter(imports.iter().filter_map(|(importer, _)| get_child(importer)));
    let parent_imports = imports.iter().filter(|(importer, _)| importer == parent);
    let child_by_item: BTreeMap<&String, String> =
        parent_imports.filter_map(|(_, imported)| Some((imported.last()?, get_child(imported)?))).collect();
    let mut graph = ImportGraph::new();
    for (importer, imported) in imports {
        let (Some(source), Some(name)) = (get_child(importer), get_child(imported)) else { continue };
        let target = children.get(&name).or(child_by_item.get(&name));
        let targets = target.filter(|&target| *target != source).cloned();
        graph.entry(source).or_default().extend(targets);
    }
    graph
}

/// Returns the modules that are on a cycle or between two cycles, with their imports of each other.
fn find_cycles(mut graph: ImportGraph) -> ImportGraph {
    loop {
        let previous = graph.clone();
        graph.values_mut().for_each(|targets| targets.retain(|target| previous.contains_key(target)));
        graph.retain(|module, targets| {
            !targets.is_empty() && previous.values().any(|imported| imported.contains(module))
        });
        if graph == previous {
            return graph;
        }
    }
}

/// Asserts that the children of the module `parent` of the crate in `source_directory` have no import cycle.
#[track_caller]
fn assert_acyclic(source_directory: &str, parent: &[&str]) {
    let parent = Vec::from_iter(parent.iter().map(|&segment| segment.into()));
    let imports = list_imports(&Path::new(env!("CARGO_MANIFEST_DIR")).join(source_directory), &[]);
    let graph = build_graph(&imports, &parent);
    assert!(graph.values().any(|targets| !targets.is_empty()), "found no imports in {source_directory} {parent:?}");
    let cycles = find_cycles(graph);
    assert!(cycles.is_empty(), "import cycle in {source_directory} {parent:?}: {cycles:#?}");
}

#[test]
fn the_library_has_no_import_cycle() {
    assert_acyclic("src", &[]);
}

#[test]
fn the_detectors_have_no_import_cycle() {
    assert_acyclic("crates/detect/src", &[]);
}

#[test]
fn the_cpu_back_end_has_no_import_cycle() {
    assert_acyclic("crates/engine/src", &["backend", "cpu"]);
}

#[test]
fn a_cycle_through_a_re_export_and_a_relative_path_is_found() {
    let files = [
        ("", "pub use first::{inner::Item, Other as Renamed};"),
        ("first inner", "fn call() { super::super::second::call() }"),
        ("second", "use crate::{third::{self, Leaf}, Item};"),
        ("third", "// use crate::first;\nmod tests {\n    use crate::second;\n}"),
    ];
    let mut imports = Vec::new();
    for (module, source) in files {
        let module = Vec::from_iter(module.split_whitespace().map(String::from));
        imports.extend(list_paths(source, &module).into_iter().map(|imported| (module.clone(), imported)));
    }
    assert_eq!(Vec::from_iter(find_cycles(build_graph(&imports, &[])).into_keys()), ["first", "second"]);
}

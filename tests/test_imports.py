"""The import contract orders the packages. This checks the files within them."""

import grimp
import networkx as nx


def test_no_files_import_each_other_in_a_cycle():
    imports = grimp.build_graph("fusion", cache_dir=None)
    graph = nx.DiGraph((x, y) for x in imports.modules for y in imports.find_modules_directly_imported_by(x))
    assert len(graph) > 100
    assert [sorted(each) for each in nx.strongly_connected_components(graph) if len(each) > 1] == []

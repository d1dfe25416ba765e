import numpy as np
import pytest

import datapipe
from datapipe import dna, genomics
from datapipe.storage import store_for
from tests.genome.conftest import genome  # noqa: F401 (a fixture)
from tests.genomics.test_predict_tracks import bases_of, its_targets


@pytest.mark.slow
@pytest.mark.usefixtures("without_beam")
def test_the_genome_the_variants_and_the_bigwigs_may_be_in_a_store(s3, genome, cli, tmp_path):  # noqa: F811
    folder, store, bases = f"{s3.url}/genome", store_for(s3.url), genome.chromosomes["chr2"]
    assert cli("genome", genome.fasta, "-o", folder, "--tracks", genome.bigwigs[1], "--workers", 1)[0] == 0
    store.write(f"{s3.url}/calls.vcf", f"chr2\t11\t.\t{bases[10]}\tNN\n".encode())
    alleles = genomics.variants(folder, f"{s3.url}/calls.vcf", length=10)
    found = datapipe.predict(lambda batch: batch["alt"], alleles, batching=2)
    assert dna.decode(found) == [f"{bases[5:10]}NN{bases[11:14]}"]

    genomics.predict_tracks(its_targets, folder, f"{s3.url}/out", length=500)
    assert store.names(f"{s3.url}/out") == ["full.bw"]
    (tmp_path / "full.bw").write_bytes(store.read(f"{s3.url}/out/full.bw"))
    assert np.array_equal(bases_of(tmp_path / "full.bw", "chr2"), genome.coverage[1]["chr2"])

"""`evidence` against published results, from files that have their own licences.

The directory holds `hedenfalk_qvalue_ref.csv` and `hedenfalk_lfdr_ref.csv` from the test data of
PyProphet, and `jager_leek_pvalues.csv`, the table `journals_pVals` of the R package swfdr.

    python -m benchmarks.published FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from jaxcheck import evidence

if __name__ == "__main__":
    input_directory = Path(sys.argv[1])
    genes = pd.read_csv(input_directory / "hedenfalk_qvalue_ref.csv")
    local_rates = pd.read_csv(input_directory / "hedenfalk_lfdr_ref.csv")
    q_values = np.asarray(evidence.q_values(genes.p))
    null_fraction = evidence.null_share(genes.p)
    print(f"null share {null_fraction:.5f}; {(q_values < 0.05).sum()} q-values below 0.05")
    print(f"largest difference from R's q-values {np.abs(q_values - genes.q_default).max():.5f}")
    differences = (
        np.asarray(evidence.local_false_discovery_rates(local_rates.p)) - local_rates.lfdr_default
    )
    print(f"from its local rates {np.abs(differences).max():.4f}")
    reports = pd.read_csv(input_directory / "jager_leek_pvalues.csv")
    estimate = evidence.literature_false_discovery_rate(
        reports.pvalue, reports.pvalueTruncated, papers=reports.pubmedID
    )
    print("false discoveries among the abstracts {:.3f} ({:.3f} to {:.3f})".format(*estimate))

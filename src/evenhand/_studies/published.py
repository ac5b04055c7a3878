"""The results published in the two papers, keyed by the studies' case names."""

# Schweighofer et al., ResNet-50: the change in performance, SPD, EOD and AOD.
PUBLISHED_DELTAS = {
    "FairFace age / gender": (0.022, 0.022, 0.017, 0.017),
    "FairFace age / race": (0.022, 0.009, 0.012, 0.007),
    "FairFace gender / age": (0.014, -0.001, -0.007, -0.004),
    "UTKFace age / gender": (0.015, 0.017, 0.015, 0.012),
    "CheXpert no_finding / age": (0.005, 0.001, 0.008, 0.003),
}
# Accuracy and SPD of each mitigation method, by case and constrained gap.
PUBLISHED_MITIGATIONS: dict[tuple[str, str], dict[str, tuple[float | None, float]]] = {
    ("FairFace age / gender", "SPD"): {
        "member": (0.794, 0.173),
        "ensemble": (0.816, 0.194),
        "fairness_weights": (0.795, 0.170),
        "at_members_gap": (0.818, 0.176),
        "at_fixed_tolerance": (0.812, 0.057),
    },
    ("UTKFace age / gender", "SPD"): {"at_fixed_tolerance": (None, 0.211)},
}
# Expected calibration error.
PUBLISHED_CALIBRATION_ERRORS = {"FairFace age / gender": {"members": 0.154, "ensemble": 0.070}}

# Kuzucu et al.: F_SP, F_EOpp, F_EOdd, F_EAcc, F_Epis, F_Alea and F_Pred.
PUBLISHED_RATIOS = {
    "SD1": (1.07, 1.00, 1.05, 1.00, 1.01, 4.68, 4.67),
    "SD2": (1.00, 1.00, 0.95, 1.00, 2.75, 0.87, 0.88),
    "SD3": (1.17, 1.01, 7.90, 0.79, 1.05, 1.04, 1.04),
    "COMPAS race": (2.84, 2.19, 1.57, 1.03, 1.55, 1.46, 1.46),
    "COMPAS sex": (0.31, 0.54, 0.40, 1.13, 0.50, 0.78, 0.78),
    "COMPAS age_cat": (2.44, 1.48, 2.37, 0.85, 4.35, 3.36, 3.37),
    "Adult race": (0.75, 1.08, 0.87, 1.12, 151, 1.00, 1.49),
    "Adult sex": (0.62, 1.04, 0.79, 1.18, 521, 1.00, 2.65),
    "D-Vlog both": (1.01, 0.89, 1.68, 0.81, 1.00, 1.00, 1.00),
    "D-Vlog audio": (0.75, 0.73, 1.40, 0.84, 1.38, 1.32, 1.32),
    "D-Vlog visual": (0.91, 0.94, 0.94, 0.96, 0.96, 1.11, 1.07),
}
# The accuracy of G0 and of G1.
PUBLISHED_ACCURACIES = {"Adult race": (0.86, 0.77), "Adult sex": (0.87, 0.73)}

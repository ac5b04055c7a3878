"""The demo, and reproductions of Schweighofer et al. (2025) and Kuzucu et al. (2024)."""

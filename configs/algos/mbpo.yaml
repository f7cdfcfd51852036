# MBPO (Janner et al., 2019) is the preset as it stands.

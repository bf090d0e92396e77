//! Internal to commitpost: database sources, sinks and relay state

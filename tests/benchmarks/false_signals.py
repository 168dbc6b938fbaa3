"""Prints the false-signal rates and the power of `bedwatch benchmark`. Run it with PYTHONPATH=tests."""

from itertools import product

from providers import simulate_cusum_signals, simulate_funnel_signals

print("hospitals, expected deaths, variation: outside 95%, outside 99.8%; a doubled ratio outside 99.8%")
for hospital_count, expected, variation in product((5, 10, 40), (10, 100), (0, 0.2)):
    rates = simulate_funnel_signals(10_000 // hospital_count, hospital_count, expected, variation).mean((0, 1))
    power = simulate_funnel_signals(100, hospital_count, expected, variation, first_ratio=2)[:, 0, 1].mean()
    print(f"{hospital_count}, {expected}, {variation}: {rates[0]:.1%}, {rates[1]:.2%}; {power:.0%}", flush=True)

print("mortality: expected deaths for each signal, in control and with doubled odds")
for mean_log_odds in (-4.5, -2):
    (false_count, expected), (true_count, _) = (
        simulate_cusum_signals(10_000_000, mean_log_odds, 2000, odds_ratio) for odds_ratio in (1, 2)
    )
    mortality = expected / 10_000_000
    print(f"{mortality:.1%}: {expected / false_count:.0f} ({false_count} signals), {expected / true_count:.0f}")

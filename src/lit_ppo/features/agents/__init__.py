"""Teams, PettingZoo and HAPPO. Other packages import this one only to build things."""

from ckptio.cli import main

raise SystemExit(main())
